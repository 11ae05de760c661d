"""Print each user's list as it is published; stop after five idle seconds."""

from hybridrec import Client

with Client() as client:
    for recommendations in client.lists(idle=5):
        print(recommendations.user, recommendations.source, [scored.item for scored in recommendations.items])
