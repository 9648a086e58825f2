"""The Triton program that pools every piece of one dtype in one launch.

Pooling is bound by memory, so the work is cut by bytes. A lane is one GPU thread: it owns one
16-byte chunk of the row for one bag, and adds that chunk of each of the bag's rows, in order.
With rows of 48 bytes, lanes 0 to 2 have bag 0 and lanes 3 to 5 bag 1. Neighbouring lanes thus
read neighbouring memory, rows of any width fill a warp, and no sum is split among lanes.

A misaligned vector faults on a GPU, so the compiler is given no hints. Each vector's address is a
count of whole vectors from `rows` or `sums`, whose own alignment Triton checks at every launch.

The interpreter runs this source too. It cannot call what Triton has already wrapped for the
compiler, such as `tl.max` and `tl.zeros`, nor run a `for` over loaded bounds.
"""

# Triton evaluates annotations inside a program, so the tuples that grow there cannot have any.
# mypy: disable-error-code="assignment, var-annotated"

import triton.language as tl

LANES = tl.constexpr(128)
CHUNK_BYTES = tl.constexpr(16)
ROWS_IN_FLIGHT = tl.constexpr(4)


def sum_bags(
    rows: tl.tensor,
    features: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    weighted: tl.tensor,
    batch_size: tl.tensor,
    width: tl.tensor,
    programs_per_feature: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """`features` has five int64s for each use of a piece, and `sums` is `[batch_size, width]`."""
    VALUES: tl.constexpr = CHUNK_BYTES * 8 // BITS
    feature = features + tl.program_id(0) // programs_per_feature * 5
    first_chunk = tl.load(feature)
    chunks_per_row = tl.load(feature + 1).to(tl.int32)
    dim = tl.load(feature + 2).to(tl.int32)
    first_bag = tl.load(feature + 3) * batch_size
    # Columns in 64 bits would take int4 some 40 registers more.
    first_column = tl.load(feature + 4).to(tl.int32)

    first_lane = tl.program_id(0) % programs_per_feature * LANES
    if first_lane >= batch_size * chunks_per_row:
        return  # The grid is sized for the widest piece.
    lane = first_lane + tl.arange(0, LANES)
    sample = lane // chunks_per_row
    chunk = lane % chunks_per_row
    live = sample < batch_size
    start = tl.load(offsets + first_bag + sample, mask=live, other=0)
    length = tl.load(offsets + first_bag + sample + 1, mask=live, other=0) - start
    longest = tl.reduce(length, 0, tl.standard._elementwise_max)

    total = tl.full((LANES, VALUES), 0, tl.float32)
    done = 0
    while done < longest:
        wanted = ()
        for step in tl.static_range(ROWS_IN_FLIGHT):
            present = done + step < length
            at = start + done + step
            row = tl.load(ids + at, mask=present, other=0)
            weight = tl.load(weights + at, mask=present & (weighted != 0), other=1.0)
            wanted += ((present[:, None], row[:, None], weight[:, None]),)

        loaded = ()
        for step in tl.static_range(ROWS_IN_FLIGHT):
            mask, index, factor = wanted[step]
            # Counting in chunks lets the compiler see that each address is a multiple of 16.
            head = rows + (first_chunk + index.to(tl.int64) * chunks_per_row) * CHUNK_BYTES
            source = head + chunk[:, None] * CHUNK_BYTES
            if BITS == 32:
                source = source.to(tl.pointer_type(tl.float32)) + tl.arange(0, VALUES)[None, :]
            elif BITS == 16:
                source = source.to(tl.pointer_type(tl.float16)) + tl.arange(0, VALUES)[None, :]
            else:
                # Words take fewer registers than bytes.
                source = source.to(tl.pointer_type(tl.uint32)) + tl.arange(0, 4)[None, :]
            header = 0
            if BITS <= 8:
                header = tl.load(head.to(tl.pointer_type(tl.uint32)), mask=mask, other=0)
            loaded += ((tl.load(source, mask=mask, other=0), header, factor),)

        # Always true, but the assembler cannot know. Without a branch here it moves each load
        # down to its use, to save registers, and the rows are fetched one after another.
        if width > done - longest:
            for step in tl.static_range(ROWS_IN_FLIGHT):
                stored, header, factor = loaded[step]
                if BITS <= 8:
                    shifted = stored[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :]
                    stored = tl.reshape(shifted & ((1 << BITS) - 1), (LANES, VALUES))
                values = stored.to(tl.float32)
                if BITS <= 8:
                    scale = header.to(tl.uint16).to(tl.float16, bitcast=True)
                    bias = (header >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
                    values = values * scale.to(tl.float32) + bias.to(tl.float32)
                total += values * factor
        done += ROWS_IN_FLIGHT

    # Scale, bias and padding were summed as if they were values. They are dropped below.
    HEADER: tl.constexpr = 32 // BITS if BITS <= 8 else 0
    SUM: tl.constexpr = sums.dtype.element_ty
    # A vector has at most 16 bytes, all from one lane. With fp32 or int8 rows, a lane's first
    # column is only a multiple of 4.
    WIDEST: tl.constexpr = 8 if tl.float16 == SUM and (BITS == 16 or BITS == 4) else 4
    edges = width | first_column | dim | WIDEST
    vector_size = edges & -edges  # The largest power of two that divides all four.
    result = total.to(SUM)
    for SIZE in tl.static_range(1, WIDEST + 1):
        if WIDEST % SIZE == 0 and vector_size == SIZE:
            # The sums are dealt out anew, so that neighbouring threads write neighbouring vectors.
            vectors = tl.reshape(result, (LANES * VALUES // SIZE, SIZE))
            vector = tl.arange(0, LANES * VALUES // SIZE)
            per_lane = VALUES // SIZE
            owner = first_lane + vector // per_lane
            # Unsigned division takes fewer instructions.
            bag = (owner.to(tl.uint32) // chunks_per_row.to(tl.uint32)).to(tl.int32)
            place = (owner - bag * chunks_per_row) * per_lane + vector % per_lane - HEADER // SIZE
            keep = (bag < batch_size) & (place >= 0) & (place < dim // SIZE)
            place += first_column // SIZE
            target = sums + (bag.to(tl.int64) * (width // SIZE) + place) * SIZE
            tl.store(target[:, None] + tl.arange(0, SIZE)[None, :], vectors, mask=keep[:, None])
