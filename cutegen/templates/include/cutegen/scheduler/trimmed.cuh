// Sequences with padding at either end. It is plain C++, so tests run it on the host.
#pragma once

#include "cutegen/scheduler/ranges.cuh"

namespace cutegen {

// One count of rows for each sequence. The tensor may be null.
struct RowCounts {
  const int* counts = nullptr;
  long long stride = 0;

  CUTEGEN_ANYWHERE int of(int sequence, int otherwise) const { return counts ? counts[sequence * stride] : otherwise; }
};

// FlashAttention's `seqused` and `leftpad`. Both count from the sequence's first row, and are clamped to its rows.
//
//   rows ──▶  │ left padding │ the trimmed sequence │ right padding │
//             0           leftpad                  used
struct TrimmedSequences : Sequences {
  RowCounts used, leftpad = {};

  CUTEGEN_ANYWHERE Span of(int sequence) const {
    const int end = used.of(sequence, rows), begin = leftpad.of(sequence, 0);  // in flight beside the bounds
    const Span whole = Sequences::of(sequence);
    const int kept = clamped(end, 0, whole.size());
    return {whole.begin + clamped(begin, 0, kept), whole.begin + kept};
  }
};

}  // namespace cutegen
