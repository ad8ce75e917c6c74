from functad.seq._batches import batches
from functad.seq._match import match
from functad.seq._pack import pack
from functad.seq._ragged import Ragged, unpack
from functad.seq._values import one_hot, ordinal

__all__ = ["Ragged", "batches", "match", "one_hot", "ordinal", "pack", "unpack"]
