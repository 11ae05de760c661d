"""Each command line in the manual's table of exports reads an export of that layout."""

import re
from pathlib import Path

import pytest

from file_reading import get_item_fields, read_content

MANUAL = (Path(__file__).parents[2] / "docs/files.md").read_text()
# The kind, the file name and the flags of each `send` command in a table.
COMMANDS = {
    file_name: (kind, flags)
    for kind, file_name, flags in re.findall(r"\| `hybridrec send (\w+) (\S+)(.*?)` \|", MANUAL)
}
TIME_MS = 1_772_359_200_000  # 2026-03-01 10:00 UTC


def make_ga4_event(name, items, user_id=None, transaction_id="(not set)"):
    return {
        "event_date": "20260301",
        "event_timestamp": f"{TIME_MS}000",
        "event_name": name,
        "event_params": [{"key": "ga_session_id", "value": {"int_value": "5"}}],
        "user_id": user_id,
        "user_pseudo_id": "11.22",
        "device": {"category": "mobile"},
        "ecommerce": {"transaction_id": transaction_id, "total_item_quantity": "3"},
        "items": [{"item_id": item, "item_name": "Pan", "quantity": quantity} for item, quantity in items],
    }


def make_segment_event(name, properties, user_id="kim"):
    return {
        "type": "track" if name else "page",
        "event": name,
        "messageId": f"m-{name}",
        "userId": user_id,
        "anonymousId": "anon",
        "timestamp": "2026-03-01T10:00:00.000Z",
        "receivedAt": "2026-03-01T10:00:02.000Z",
        "context": {"library": {"name": "analytics.js"}},
        "properties": properties,
    }


# The content of each file, and the user, item, type, quantity and rating of its events.
PURCHASE_EXPORTS = {
    "orders_export.csv": (
        "Name,Email,Financial Status,Paid at,Fulfillment Status,Created at,Lineitem quantity,Lineitem name,"
        "Lineitem sku,Lineitem fulfillment status,Cancelled at,Refunded Amount,Id\n"
        "#1,kim@example.com,paid,,fulfilled,2026-03-01 11:00:00 +0100,2,Pan,pan,fulfilled,,0.00,71\n"
        "#1,kim@example.com,,,,2026-03-01 11:00:00 +0100,1,Lid,lid,pending,,,\n"
        "#2,lee@example.com,voided,,unfulfilled,2026-03-01 11:00:00 +0100,1,Pan,pan,pending,,0.00,72\n"
        "#2,lee@example.com,,,,2026-03-01 11:00:00 +0100,1,Lid,lid,pending,,,\n"
        "#3,max@example.com,paid,,unfulfilled,2026-03-01 11:00:00 +0100,1,Pan,pan,pending,2026-03-02,0,73\n"
        "#3,max@example.com,,,,2026-03-01 11:00:00 +0100,1,Lid,lid,pending,,,\n",
        [("kim@example.com", "pan", None, 2, None), ("kim@example.com", "lid", None, 1, None)],
    ),
    "wc-orders.csv": (
        "Order Number,Order Status,Order Date,Email (Billing),State Code (Billing),Order Refund Amount,SKU,"
        "Item #,Item Name,Quantity (- Refund),Item Cost\n"
        "5,Completed,2026-03-01 10:00,kim@example.com,OK,0,pan,1,Pan,2,20\n"
        "6,Failed,2026-03-01 10:00,lee@example.com,CA,0,pan,1,Pan,1,20\n"
        "7,Pending payment,2026-03-01 10:00,lee@example.com,CA,0,pan,1,Pan,1,20\n"
        "8,Processing,2026-03-01 10:00,lee@example.com,CA,0,lid,1,Lid,1,5\n",
        [("kim@example.com", "pan", None, 2, None), ("lee@example.com", "lid", None, 1, None)],
    ),
    "ga4-events.jsonl": (
        [
            make_ga4_event("page_view", []),
            make_ga4_event("view_item", [("pan", None)]),
            make_ga4_event("begin_checkout", [("pan", "2")]),
            make_ga4_event("purchase", [("pan", "2"), ("lid", "1")], "kim", "T1"),
        ],
        [
            ("11.22", "pan", "view", None, None),
            ("kim", "pan", "purchase", 2, None),
            ("kim", "lid", "purchase", 1, None),
        ],
    ),
    "segment.jsonl": (
        [
            make_segment_event(None, {"product_id": "pan"}),
            make_segment_event("Product Viewed", {"product_id": "pan", "sku": "P-1"}, None),
            make_segment_event(
                "Order Completed", {"order_id": "o1", "products": [{"product_id": "lid", "quantity": 2}]}
            ),
        ],
        [("anon", "pan", "view", None, None), ("kim", "lid", "purchase", 2, None)],
    ),
    "feedback.jsonl": (
        [
            {
                "FeedbackType": name,
                "UserId": "kim",
                "ItemId": item,
                "Timestamp": "2026-03-01T10:00:00Z",
                "Comment": "",
            }
            for name, item in [("read", "pan"), ("star", "lid")]
        ],
        [("kim", "pan", "view", None, None), ("kim", "lid", "purchase", None, None)],
    ),
    "interactions.csv": (
        "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE\nkim,pan,1772359200,View,1\nkim,lid,1772359200,Purchase,5\n",
        [("kim", "pan", "view", None, None), ("kim", "lid", "purchase", None, None)],
    ),
    "shop.inter": (
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t20\t4\t1772359200\n",
        [("1", "20", None, None, 4)],
    ),
    "ratings.dat": ("1::20::4::1772359200\n", [("1", "20", None, None, 4)]),
}
FEED_ITEMS = {
    "pan-s": {
        "title": "Pan",
        "group": "Acme",
        "parent": "pan",
        "categories": ["Home > Pans"],
        "available": True,
    },
    "lid": {"title": "Lid", "parent": None, "available": False},
}
ITEM_EXPORTS = {
    "products_export.csv": (
        "Handle,Title,Vendor,Type,Tags,Published,Option1 Value,Variant SKU,Variant Inventory Tracker,"
        "Variant Inventory Qty,Variant Inventory Policy,Image Src,Status\n"
        'pan,Pan,Acme,Pans,"iron, gift",true,S,pan-s,shopify,0,deny,1.jpg,active\n'
        "pan,,,,,,L,pan-l,shopify,0,continue,,\n"
        "lid,Lid,,,,true,S,lid-s,shopify,4,deny,,draft\n"
        "lid,,,,,,L,lid-l,shopify,4,deny,,\n"
        "card,Card,,,,true,Default Title,,,0,deny,,active\n",
        {
            "pan-s": FEED_ITEMS["pan-s"]
            | {"categories": ["Pans"], "tags": ["gift", "iron"], "available": False},
            "pan-l": FEED_ITEMS["pan-s"] | {"categories": ["Pans"], "tags": ["gift", "iron"]},
            "lid-s": {"title": "Lid", "parent": "lid", "available": False},
            "lid-l": {"title": "Lid", "parent": "lid", "available": False},
            "pan": {"available": None},
            "lid": {"available": None},
            "card": {"title": "Card", "parent": None, "available": True},
        },
    ),
    "wc-products.csv": (
        "ID,Type,SKU,Name,Published,Is featured?,Visibility in catalog,Tax status,In stock?,Stock,Categories,"
        "Parent,Attribute 1 visible\n"
        '4,variable,,Pan,1,0,visible,taxable,1,,"Home > Pans, Sale",,1\n'
        "5,variation,pan-s,Pan S,1,0,visible,taxable,backorder,0,,id:4,0\n"
        "6,simple,lid,Lid,-1,1,visible,none,1,3,,,\n"
        "7,simple,pot,Pot,1,0,hidden,none,1,3,,,\n",
        {
            "4": {"title": "Pan", "parent": None, "categories": ["Home > Pans", "Sale"], "available": True},
            "pan-s": {"title": "Pan S", "parent": "4", "available": True},
            "lid": {"title": "Lid", "parent": None, "available": False},
            "pot": {"title": "Pot", "parent": None, "available": False},
        },
    ),
    "feed.tsv": (
        "id\ttitle\tavailability\tavailability_date\tcondition\tbrand\tproduct_type\titem_group_id\n"
        "pan-s\tPan\tin_stock\t\tnew\tAcme\tHome > Pans\tpan\n"
        "lid\tLid\tout of stock\t2026-05-01T00:00Z\tused\t\t\t\n",
        FEED_ITEMS,
    ),
    "feed.xml": (
        '<?xml version="1.0"?><rss xmlns:g="urn:example"><channel><title>Shop</title>'
        "<item><g:id>pan-s</g:id><title>Pan</title><g:availability>in_stock</g:availability><g:brand>Acme</g:brand>"
        "<g:product_type>Home &gt; Pans</g:product_type><g:item_group_id>pan</g:item_group_id></item>"
        "<item><g:id>lid</g:id><title>Lid</title><g:availability>out_of_stock</g:availability></item></channel></rss>",
        FEED_ITEMS | {"lid": {"title": "Lid", "available": False}},
    ),
    "items.jsonl": (
        [
            {
                "ItemId": "pan",
                "IsHidden": False,
                "Categories": ["home"],
                "Labels": {"a": ["iron"], "b": [0.5]},
            },
            {
                "ItemId": "lid",
                "IsHidden": True,
                "Categories": [],
                "Labels": ["glass"],
                "Timestamp": "2020-01-01",
            },
        ],
        {
            "pan": {"categories": ["home"], "tags": ["iron"], "available": True},
            "lid": {"categories": [], "tags": ["glass"], "available": False},
        },
    ),
    "items.csv": (
        "ITEM_ID,PRICE,CATEGORY_L1,CREATION_TIMESTAMP\npan,20,home|sale,1772359200\n",
        {"pan": {"categories": ["home", "sale"], "launches": TIME_MS, "price": 20}},
    ),
    "shop.item": (
        "item_id:token\tmovie_title:token_seq\tclass:token_seq\n20\tThe Pan\tComedy Drama\n",
        {"20": {"title": "The Pan", "categories": ["Comedy", "Drama"]}},
    ),
}


def read_export(directory, file_name, content):
    kind, flags = COMMANDS[file_name]
    return read_content(directory, content, flags, file_name=file_name, kind=kind)


def test_every_documented_command_has_an_export():
    assert COMMANDS.keys() == PURCHASE_EXPORTS.keys() | ITEM_EXPORTS.keys()


@pytest.mark.parametrize("file_name", PURCHASE_EXPORTS)
def test_purchases_export_gives_its_events(tmp_path, file_name):
    content, expected_events = PURCHASE_EXPORTS[file_name]
    frame = read_export(tmp_path, file_name, content).frame
    field_names = ("user", "item", "type", "quantity", "rating")
    assert [tuple(map(row.get, field_names)) for row in frame.to_dicts()] == expected_events
    assert set(frame["timestamp"]) == {TIME_MS}


@pytest.mark.parametrize("file_name", ITEM_EXPORTS)
def test_items_export_gives_its_items(tmp_path, file_name):
    content, expected_items = ITEM_EXPORTS[file_name]
    assert get_item_fields(read_export(tmp_path, file_name, content)) == expected_items
