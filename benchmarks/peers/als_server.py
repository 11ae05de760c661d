"""implicit's ALS behind aiohttp. Each request reads the user's history from Redis and folds it in.

Usage: als_server.py DIRECTORY REDIS_URL PORT
"""

import sys
from pathlib import Path

import msgspec
import numpy as np
import redis.asyncio
import uvloop
from aiohttp import web
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))
import data

directory, redis_url, port = sys.argv[1:]
threadpool_limits(1)
dataset = data.load_shop(Path(directory))
user_items = csr_matrix(dataset.purchase_matrix)
item_ids = [item.id for item in dataset.items]
model = AlternatingLeastSquares(factors=64, regularization=30, alpha=10, random_state=0)
model.fit(user_items, show_progress=False)
model.num_threads = 1
redis_client = redis.asyncio.from_url(redis_url)


async def store_histories(_: web.Application) -> None:
    """Write each user's item indices to Redis."""
    histories = {f"als:{user}": user_items[row].indices.tobytes() for row, user in enumerate(dataset.users)}
    await redis_client.mset(histories)


async def recommend_items(request: web.Request) -> web.Response:
    """Respond with the top 10 items for the user in the request's path."""
    stored_history = await redis_client.get(f"als:{request.match_info['user']}")
    item_indices = np.frombuffer(stored_history, np.int32).copy()
    weights = np.ones(len(item_indices), np.float32)
    history = csr_matrix((weights, item_indices, [0, len(item_indices)]), shape=(1, len(item_ids)))
    rows, scores = model.recommend(0, history, recalculate_user=True)
    items = [
        {"item": item_ids[row], "score": score} for row, score in zip(rows, scores.tolist(), strict=True)
    ]
    return web.Response(body=msgspec.json.encode({"items": items}), content_type="application/json")


app = web.Application()
app.on_startup.append(store_histories)
app.router.add_get("/v1/users/{user}/recommendations", recommend_items)
web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop())
