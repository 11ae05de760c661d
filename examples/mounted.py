"""hybridrec inside a Faust app of your own, which consumes its output. Run: python mounted.py worker"""

from collections.abc import AsyncIterable

import faust

import hybridrec

settings = hybridrec.Settings()
app = faust.App(f"{settings.name}-shop", broker=f"kafka://{settings.kafka}")
app.boot_strategy.enable_web = False  # Faust's own server would take port 6066, on every address
plugin = hybridrec.mount(app, settings)


@app.agent(plugin.models_topic)
async def print_models(records: AsyncIterable[hybridrec.ModelRecord]) -> None:
    async for record in records:
        print(f"new model: {record.model}")


@app.agent(plugin.recommendations_topic)
async def print_lists(lists: AsyncIterable[hybridrec.Recommendations]) -> None:
    async for recommendations in lists:
        print(f"new list for {recommendations.user}: {[scored.item for scored in recommendations.items]}")


if __name__ == "__main__":
    app.main()
