"""A small simulated shop. Each customer is interested in one category, and may add a second."""

import random
import time
from typing import Any

PRODUCT_NAMES = {
    "coffee": (
        "espresso beans, filter papers, burr grinder, milk frother, moka pot, "
        "pour-over kettle, tamper, cold brew jar, decaf beans, travel mug, cafetiere, "
        "drip scale"
    ),
    "camping": (
        "tent, sleeping bag, head torch, gas stove, folding chair, water filter, "
        "roll mat, tarp, mess tins, compass, lantern, dry bag"
    ),
    "baking": (
        "loaf tin, rolling pin, bread flour, piping bags, cake stand, dough scraper, "
        "muffin tray, vanilla pods, cooling rack, proving basket, whisk, "
        "cookie cutters"
    ),
    "garden": (
        "trowel, tomato seeds, watering can, pruning shears, compost, seed trays, "
        "hose, kneeling pad, plant labels, bird feeder, twine, herb pots"
    ),
    "cycling": (
        "helmet, inner tubes, chain oil, rear light, floor pump, saddle bag, "
        "padded gloves, bottle cage, tyre levers, mudguards, bell, pannier"
    ),
    "painting": (
        "watercolours, sable brushes, sketchbook, easel, palette, canvas, "
        "masking tape, charcoal, acrylics, brush cleaner, ink pens, fixative"
    ),
    "baby": (
        "muslin cloths, night light, bibs, teething ring, sleep suit, bath toys, "
        "changing mat, sippy cup, board books, rattle, wipes, cot sheets"
    ),
    "dog": (
        "lead, chew toy, kibble, water bowl, tennis balls, grooming comb, "
        "training treats, harness, basket, whistle, raincoat, shampoo"
    ),
}
ITEMS_BY_CATEGORY = {
    category: [f"{category}: {name}" for name in names.split(", ")]
    for category, names in PRODUCT_NAMES.items()
}
CATEGORIES = list(PRODUCT_NAMES)
PRICES = (24.0, 6.5, 45.0, 12.0, 8.0)
# An item, and another that its buyers often add to the order.
COMPLEMENTS = {"camping: tent": "camping: roll mat", "coffee: espresso beans": "coffee: tamper"}
COMPLEMENT_PROBABILITY = 0.5
USER_COUNT = 600
HISTORY_SECONDS = 90 * 86_400
NEW_INTEREST_PROBABILITY = 0.1
LATEST_INTEREST_PROBABILITY = 0.7  # otherwise a purchase is from any of the user's interests


class ShopSimulator:
    """Generates a catalogue and purchases, as events for `Client.send`.

    Attributes:
        interests: Each user's categories, oldest first.
    """

    def __init__(self, seed: int = 0) -> None:
        self._rng = random.Random(seed)
        self.interests = {
            f"customer-{number}": [self._rng.choice(CATEGORIES)] for number in range(1, USER_COUNT + 1)
        }

    def list_items(self) -> list[dict[str, Any]]:
        """Return an item update for each item of the catalogue."""
        return [
            {
                "item": item,
                "title": item,
                "categories": [category],
                "tags": [category, item.split()[-1]],
                "price": PRICES[index % len(PRICES)],
            }
            for category, items in ITEMS_BY_CATEGORY.items()
            for index, item in enumerate(items)
        ]

    def generate_purchase(self) -> dict[str, Any]:
        """Return a purchase by a random user, who may gain an interest. Popularity falls with rank."""
        user = f"customer-{self._rng.randint(1, USER_COUNT)}"
        interests = self.interests[user]
        sample = self._rng.random()
        if sample < NEW_INTEREST_PROBABILITY and len(interests) == 1:
            interests.append(self._rng.choice([other for other in CATEGORIES if other not in interests]))
        category = interests[-1] if sample < LATEST_INTEREST_PROBABILITY else self._rng.choice(interests)
        items = ITEMS_BY_CATEGORY[category]
        weights = [1 / (rank + 4) for rank in range(len(items))]
        return {"user": user, "item": self._rng.choices(items, weights)[0]}

    def generate_history(self, order_count: int = 4000) -> list[dict[str, Any]]:
        """Return `order_count` orders, evenly spaced over the last HISTORY_SECONDS, as purchases."""
        start_time = time.time() - HISTORY_SECONDS
        purchases = []
        for index in range(order_count):
            purchase = self.generate_purchase() | {
                "timestamp": start_time + HISTORY_SECONDS * index / order_count
            }
            purchases.append(purchase)
            if purchase["item"] in COMPLEMENTS and self._rng.random() < COMPLEMENT_PROBABILITY:
                purchases.append(purchase | {"item": COMPLEMENTS[purchase["item"]]})
        return purchases
