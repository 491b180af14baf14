"""Chunks of tokens that each lie in one document. Without `cu_seqlens`, each row of a batch is one.

Document n's chunks have the slots from `cu_seqlens[n] // CHUNK + n`, so the host needs to know no length.
A slot may be empty.
"""

import triton
import triton.language as tl


@triton.jit
def bounds_of(document: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Its first slot, its first token and its end, which lie within the row whatever `cu_seqlens` holds."""
    if cu_seqlens is None:
        begin = tl.cast(document, tl.int64) * length
        slot, end = tl.cast(document, tl.int64) * tl.cdiv(length, CHUNK), begin + length
    else:
        begin = tl.minimum(tl.maximum(tl.load(cu_seqlens + document).to(tl.int64), 0), length)
        end = tl.minimum(tl.load(cu_seqlens + document + 1).to(tl.int64), length)
        slot = begin // CHUNK + document
    return slot, begin, end


@triton.jit
def chunk_in(  # type: ignore[no-untyped-def]
    slot: tl.tensor, cu_seqlens: tl.tensor, documents: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
):
    """Its first token, and its document's first token and end."""
    if cu_seqlens is None:
        document = tl.cast(slot // tl.cdiv(length, CHUNK), tl.int32)
    else:
        document, after = documents * 0, documents
        for _halving in range(32):
            if after - document > 1:
                middle = (document + after) // 2
                is_before = tl.load(cu_seqlens + middle) // CHUNK + middle <= slot
                document, after = tl.where(is_before, middle, document), tl.where(is_before, after, middle)
    first, begin, end = bounds_of(document, cu_seqlens, length, CHUNK)
    return begin + tl.maximum(slot - first, 0) * CHUNK, begin, end
