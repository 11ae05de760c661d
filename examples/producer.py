"""Send a catalogue row, a tag and a purchase. Any Kafka producer can write the same JSON."""

from hybridrec import Client

with Client() as client:
    client.item("teapot", title="Blue teapot", categories=["kitchen"])
    client.tag("teapot", "tea", "ceramic")
    client.purchase("ada", "teapot", quantity=2, id="order-1")
    print("sent")
