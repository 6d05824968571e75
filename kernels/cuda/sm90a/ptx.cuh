// Hopper's barriers, bulk copies and clusters. Addresses are 32-bit shared-memory ones.
#pragma once

#include <cuda.h>

#include "cuda/common/ptx.cuh"

namespace sprat::cuda::sm90a {

// An mbarrier: a phase ends when its arrivals have come and its expected bytes have landed.
struct Barrier {
  uint32_t address;

  SPRAT_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  SPRAT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  SPRAT_DEVICE void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity.
  SPRAT_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Lets the copy engine, and the rest of the cluster, see barriers that this thread initialised.
SPRAT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's loads and stores of shared memory before the copy engine's later writes.
SPRAT_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// For a value that is the same across the warp. ptxas then knows so, and may keep it, and whatever
// follows from it, in uniform registers.
template <class Value>
SPRAT_DEVICE Value warp_uniform(Value value) {
  return __shfl_sync(~0u, value, 0);
}

// True in one lane of a warp, and known by the compiler to be so.
SPRAT_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

SPRAT_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

SPRAT_DEVICE void copy_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier landed,
                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(landed.address), "l"(policy)
      : "memory");
}

// What lies outside the tensor arrives as zeros. A multicast to two CTAs lands at the same
// address in each, and counts on each one's barrier.
SPRAT_DEVICE void copy_box(uint32_t to, const CUtensorMap& map, int column, int row, Barrier landed,
                           bool to_both) {
#define SPRAT_COPY_BOX(options, ctas)                                                       \
  asm volatile(                                                                             \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" options \
      " [%0], [%1, {%2, %3}], [%4]" ctas ";" ::"r"(to),                                     \
      "l"(&map), "r"(column), "r"(row), "r"(landed.address)                                 \
      : "memory")
  if (to_both) {
    SPRAT_COPY_BOX(".multicast::cluster", ", 3");
  } else {
    SPRAT_COPY_BOX("", "");
  }
#undef SPRAT_COPY_BOX
}

SPRAT_DEVICE void prefetch_to_l2(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

SPRAT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Waits for the threads of the CTA's first warps.
template <int Warps>
SPRAT_DEVICE void sync_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * Warps) : "memory");
}

// Once, at the start. The consumers do not wait.
template <int ConsumerWarps>
SPRAT_DEVICE void signal_producer() {
  asm volatile("bar.arrive 2, %0;" ::"n"(32 * (ConsumerWarps + 1)) : "memory");
}

template <int ConsumerWarps>
SPRAT_DEVICE void wait_for_consumers() {
  asm volatile("bar.sync 2, %0;" ::"n"(32 * (ConsumerWarps + 1)) : "memory");
}

// Every thread of a cluster does both. They order no memory but published barriers.
SPRAT_DEVICE void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
SPRAT_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

SPRAT_DEVICE uint32_t in_cta(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

SPRAT_DEVICE void arrive_in_cta(int rank, Barrier barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(barrier.address, rank))
               : "memory");
}

// Writes to the shared memory of CTA `rank` of the cluster, counting the bytes on its barrier.
SPRAT_DEVICE void send(int rank, uint32_t to, uint4 values, Barrier landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_cta(to, rank)),
      "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(in_cta(landed.address, rank))
      : "memory");
}

SPRAT_DEVICE void store_release(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

SPRAT_DEVICE uint64_t load_acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

template <int Registers>
SPRAT_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
SPRAT_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace sprat::cuda::sm90a
