// TMA loads in software. Hopper's TMA cannot count on a peer CTA's barrier, and cannot be made to finish late.
#pragma once

#include "state.cuh"

inline const TensorMap* find_map(Call call, const u64* encoded) {
  u64 key = 0;
  for (u32 i = 0; i < 16; ++i) key = key * 0x100000001b3 + encoded[i];
  for (const TensorMap& map : call.launch.maps) {
    if (map.key == key) return &map;
  }
  call.require(false, Fault::kUnknownMap);
  return nullptr;
}

inline u32 box_bytes(const TensorMap& map) {
  return map.stride_bytes[0] * map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
}

inline void store_shared(u32 address, uint4 chunk) {
  asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y),
               "r"(chunk.z), "r"(chunk.w));
}

// Returns 16 bytes of a line of `line_bytes`, with zeros for those outside it.
inline uint4 load_chunk(const char* line, long long offset, long long line_bytes) {
  if (offset < 0 || offset >= line_bytes) return {};
  const uint4 chunk = *reinterpret_cast<const uint4*>(line + offset);
  const auto kept = [&](u32 word, int start) {
    const long long bytes = line_bytes - offset - start;
    return bytes >= 4 ? word : bytes <= 0 ? 0 : word & (1u << 8 * bytes) - 1;
  };
  return {kept(chunk.x, 0), kept(chunk.y, 4), kept(chunk.z, 8), kept(chunk.w, 12)};
}

inline void copy_box(Call call, const Pending& load, Lanes lanes) {
  const TensorMap& map = *load.map;
  const u32 element_bytes = map.stride_bytes[0], row_bytes = map.box[0] * element_bytes;
  const u32 swizzle = map.swizzle_bytes && !call.spoiled(Spoiling::kUnswizzledLoads) ? map.swizzle_bytes / 16 - 1 : 0;
  for (u32 row = lanes.index(); row < load.bytes / row_bytes; row += lanes.count()) {
    call.exit_after_fault();
    const char* line = map.address;
    long long line_bytes = 1ll * map.sizes[0] * element_bytes;
    for (u32 dim = 1, rest = row; dim < 5; rest /= map.box[dim++]) {
      const long long index = 1ll * load.coordinates[dim] + rest % map.box[dim];
      if (index < 0 || index >= map.sizes[dim]) line_bytes = 0;
      line += index * map.stride_bytes[dim];
    }
    for (u32 byte = 0; byte < row_bytes; byte += 16) {
      const u32 plain = load.target + row * row_bytes + byte;
      const uint4 chunk = load_chunk(line, 1ll * load.coordinates[0] * element_bytes + byte, line_bytes);
      store_shared(plain ^ (plain >> 7 & swizzle) << 4, chunk);
    }
  }
}

inline void finish_load(Call call, const Pending& load, u32 barrier, Lanes lanes) {
  if (load.map) {
    copy_box(call, load, lanes);
  } else {
    for (u32 byte = 16 * lanes.index(); byte < load.bytes; byte += 16 * lanes.count()) {
      store_shared(load.target + byte, load_chunk(load.source, byte, load.bytes));
    }
  }
  lanes.sync();
  if (lanes.is_first()) {
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(barrier), "r"(load.bytes)
                 : "memory");
  }
}
