"""The format's limits, as the spec states them."""

MAX_DOCUMENT_BYTES = 256 << 20
MAX_DESCRIPTION_BYTES = 1 << 30
MAX_SHARD_ENTRIES = 1 << 16
MAX_SAMPLE_TOKENS = 1 << 24
MAX_COLUMNS = 1024
MAX_TEXT_LENGTH = 1024
# Arrow's 32-bit lists hold under 2**31 values: MAX_BATCH_TOKENS * MAX_WIDTH stays below that.
MAX_BATCH_TOKENS = 1 << 15
MAX_WIDTH = (1 << 16) - 1
MAX_CODED_CHUNK_TOKENS = 256
#: Decoded bytes for each byte of a block, so that a small file cannot ask for much memory.
MAX_EXPANSION = 256
#: A sample may decode to this many bytes, or to so many for each byte of its shard.
MAX_SAMPLE_BYTES, MAX_SAMPLE_EXPANSION = 256 << 20, 1024
