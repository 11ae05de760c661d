"""The table of column names: which column holds which field, unless the user says otherwise."""

import re
from collections.abc import Iterable

from hybridrec.files.options import FileKind, ReadOptions

_USER_ALIASES = """
    user userid customerid customer customerno customernumber clientid client householdid householdkey
    visitorid accountid memberid buyerid buyer shopperid customeruniqueid customeruserid customeruser
    reviewerid username uid userpseudoid anonymousid customeremail email billingemail emailbilling buyeremail
"""
_ITEM_ALIASES = """
    item itemid sku stockcode productid product productcode movieid articleid artistid trackid asin
"""
_RARER_ITEM_ALIASES = "lineitemsku variantsku productsku itemsku itemcode bookid songid isbn parentasin"
_ALIAS_TEXTS: dict[FileKind, dict[str, str]] = {
    "purchases": {
        "user": _USER_ALIASES,
        "item": f"{_ITEM_ALIASES} {_RARER_ITEM_ALIASES}",
        "timestamp": """
            timestamp datetime invoicedate orderdate purchasedate transactiondate eventtime createdat
            eventtimestamp orderpurchasetimestamp purchasedat orderedat datecreated unixreviewtime
            saledate eventdate date time ts ordertime transactiontime
        """,
        "quantity": """
            quantity qty units lineitemquantity itemquantity productquantity productqty orderquantity
            qtyordered quantityordered quantitypurchased quantityrefund unitssold plays playcount listencount
        """,
        "rating": "rating stars bookrating userrating starrating reviewrating reviewscore overall",
        "type": """
            type eventtype event action eventname feedbacktype interactiontype actiontype behaviortype
            behaviourtype behavior behaviour
        """,
        "id": "id eventid messageid",  # an order number comes first; see orders.py
        "status": "",  # see statuses.py
        "price": "unitprice priceperunit priceeach lineitemprice price itemprice productprice itemcost",
        "total": "linetotal lineitemtotal rowtotal lineamount extendedprice",  # see prices.py
        "into": "into mergeinto mergedinto",
    },
    "tags": {
        "item": f"{_ITEM_ALIASES} {_RARER_ITEM_ALIASES}",
        "tag": "tag tagname label keyword",
        "tags": "tags labels keywords",
        "user": _USER_ALIASES,
        "id": "id",
        "remove": "remove",
        "timestamp": "timestamp",
    },
    "items": {
        "item": f"{_ITEM_ALIASES} id {_RARER_ITEM_ALIASES} offerid handle urlhandle",
        "title": "title name productname itemname prodname producttitle movietitle booktitle description",
        "group": "group brand artist manufacturer author vendor brands brandname itembrand bookauthor",
        "parent": "parent parentid parentsku itemgroupid",
        "categories": """
            categories category genres genre department producttype productcategory googleproductcategory
            categoryname productcategoryname categorycode categoryl1 itemcategory producttypename class
        """,
        "tags": "tags labels keywords",
        "features": "features embedding vector",
        "available": "available instock isavailable isinstock availability stockstatus",
        "launches": "launches launchdate availablefrom",
        "expires": "expires expiresat expirationdate availableuntil",
        "deleted": "deleted isdeleted",
        "timestamp": "timestamp",
        "status": "",  # see availability.py
        "price": """
            price variantprice unitprice currentprice sellingprice regularprice retailprice listprice
            productprice itemprice
        """,
        "attributes": "attributes",
    },
    "lists": {"user": _USER_ALIASES, "item": _ITEM_ALIASES, "rank": "rank position", "score": "score"},
}
# For each field of each kind of file, its normalized column names in order of preference.
COLUMN_ALIASES = {
    kind: {field_name: text.split() for field_name, text in texts.items()}
    for kind, texts in _ALIAS_TEXTS.items()
}
REQUIRED_FIELDS: dict[FileKind, tuple[str, ...]] = {
    "purchases": ("user", "item"),
    "tags": ("item",),
    "items": ("item",),
    "lists": ("user", "item"),
}
# An envelope or a namespace before a name, or a RecBole type after it.
_AFFIX_PATTERN = re.compile(r"^(?:(?:properties|ecommerce|data|payload)\.|g:)+|:(?:token|float)(?:_seq)?$")


def normalize_name(name: str) -> str:
    """Return the column name `name` case-folded, without affixes, and with only its letters and digits."""
    return re.sub(r"[\W_]", "", _AFFIX_PATTERN.sub("", name.strip().casefold()))


def split_name(name: str) -> set[str]:
    """Return the lowercase words of the column name `name`, which may be in camel case."""
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def build_word_set(text: str) -> frozenset[str]:
    """Return the words of `text`, which whitespace separates."""
    return frozenset(text.split())


def find_fields(header: Iterable[str], kind: FileKind, options: ReadOptions) -> set[str]:
    """Return the fields of a file of `kind` that `header` has a column for, by an alias or by `options`."""
    names = set(map(normalize_name, header)) - {""}
    return {
        field_name
        for field_name, aliases in COLUMN_ALIASES[kind].items()
        if names.intersection([*aliases, *map(normalize_name, options.get_paths(kind, field_name) or ())])
    }
