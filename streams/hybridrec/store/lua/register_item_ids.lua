-- ARGV: a packed list of item ids, to append to the shard's log of them.
register_item_ids(cmsgpack.unpack(ARGV[1]))
