"""How a shard's series outlast the process: as a journal, in a store of blobs."""
