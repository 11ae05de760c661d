"""What a user's type checker sees. mypy checks this file, and reports each `ignore` that is not needed."""

from typing import assert_type

import faust

from hybridrec import AsyncClient, Client, Recommendations, ScoredItem, mount


def use_client(client: Client) -> None:
    assert_type(client.recommend("ada", top=3, filter={"price": {"$lt": 20}}), Recommendations)
    assert_type(client.similar("tea", 3, user="ada")[0], ScoredItem)
    assert_type(next(client.lists()), Recommendations)
    client.recommend("ada", tpo=3)  # type: ignore[call-arg]
    client.recommend("ada", top="3")  # type: ignore[arg-type]
    client.purchase("ada")  # type: ignore[call-arg]


async def use_async_client(client: AsyncClient) -> None:
    assert_type(await client.recommend(items=["tea"], boosts=[{"filter": {}, "factor": 2}]), Recommendations)
    assert_type(await anext(client.lists()), Recommendations)
    await client.item("tea", availible=False)  # type: ignore[call-arg]


async def use_plugin(app: faust.App) -> None:
    assert_type(await mount(app).recommend("ada"), Recommendations)
