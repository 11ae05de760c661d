"""Request several lists at once from asyncio, as a product page would."""

import asyncio

from hybridrec import AsyncClient


async def print_product_page(user: str, item: str) -> None:
    async with AsyncClient() as client:
        await client.purchase(user, item, type="view")
        recommendations, similar_items = await asyncio.gather(
            client.recommend(user, top=3, exclude=[item]), client.similar(item, top=3)
        )
    print("for you:", [scored.item for scored in recommendations.items])
    print("similar:", [scored.item for scored in similar_items])


asyncio.run(print_product_page("ada", "teapot"))
