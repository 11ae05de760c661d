"""The methods that request lists of items and of users."""

from collections.abc import Iterable
from typing import Unpack

from hybridrec.client.fields import Id, ListFields, RecommendFields, SurfaceOptions
from hybridrec.client.transport import Transport
from hybridrec.domain.responses import Audience, Recommendations, ScoredItem, ScoredUser, Similar, User


class RelatedItems(list[ScoredItem]):
    """Items that are related to another, best first. `arm` is the user's arm in an experiment, or None."""

    def __init__(self, response: Similar) -> None:
        super().__init__(response.items)
        self.arm = response.arm


class ListMethods(Transport):
    """A method about one item raises `NotFoundError` if that is unknown."""

    async def recommend(self, user: Id | None = None, **fields: Unpack[RecommendFields]) -> Recommendations:
        """Return the list for `user`, for a basket of `items`, or for both."""
        return await self._post(Recommendations, "/v1/recommendations", {"user": user, **fields})

    async def recommend_for_user(self, user: Id, **fields: Unpack[ListFields]) -> Recommendations:
        """Return the list for `user` as `recommend` does, but by a GET request."""
        return await self._get(Recommendations, "/v1/users/{user}/recommendations", user, **fields)

    async def buy_again(self, user: Id, **fields: Unpack[ListFields]) -> Recommendations:
        """Return items that `user` has bought, those due soonest first."""
        return await self._get(Recommendations, "/v1/users/{user}/buy-again", user, **fields)

    async def similar(
        self, item: Id, top: int | None = None, **fields: Unpack[SurfaceOptions]
    ) -> RelatedItems:
        """Return the `top` items most similar to `item`."""
        top = self._resolve_top(top, fields)
        return RelatedItems(await self._get(Similar, "/v1/items/{item}/similar", item, top=top, **fields))

    async def bought_together(
        self, item: Id, top: int | None = None, **fields: Unpack[SurfaceOptions]
    ) -> RelatedItems:
        """Return the `top` items that share a basket with `item` more often than popularity explains."""
        top = self._resolve_top(top, fields)
        path = "/v1/items/{item}/bought-together"
        return RelatedItems(await self._get(Similar, path, item, top=top, **fields))

    async def trending(
        self, top: int | None = None, *, hours: float | None = None, **fields: Unpack[SurfaceOptions]
    ) -> Recommendations:
        """Return the `top` items with the most buyers in the last `hours`."""
        return await self._get(Recommendations, "/v1/trending", top=top, hours=hours, **fields)

    async def new_arrivals(self, top: int | None = None, **fields: Unpack[SurfaceOptions]) -> Recommendations:
        """Return `top` of the newest items, ranked for `user` if one is given."""
        return await self._get(Recommendations, "/v1/new-arrivals", top=top, **fields)

    async def audience(self, item: Id, top: int | None = None) -> list[ScoredUser]:
        """Return the `top` users most likely to buy `item`; by default, `settings.audience` of them."""
        audience = await self._get(
            Audience, "/v1/items/{item}/audience", item, top=top or self.settings.audience
        )
        return audience.users

    async def campaign(
        self, items: Iterable[Id], users: Iterable[Id] | None = None, top: int | None = None
    ) -> str:
        """Return the audiences of `items` as CSV of item, user and score, each user under their best item.

        An audience has at most `top` users. If `users` is given, only those are candidates.
        """
        return await self._post(str, "/v1/audiences", {"items": items, "users": users, "top": top})

    async def user(self, user: Id) -> User:
        """Return the purchases and tastes of `user`. Raise `NotFoundError` if they have no event."""
        return await self._get(User, "/v1/users/{user}", user)

    def _resolve_top(self, top: int | None, fields: SurfaceOptions) -> int | None:
        """Return `top`, or else this client's setting if it is set and `fields` imply no other length."""
        has_explicit_length = not fields.keys().isdisjoint(("candidates", "scenario", "experiment"))
        if top is None and "top" in self.settings.model_fields_set and not has_explicit_length:
            return self.settings.top
        return top
