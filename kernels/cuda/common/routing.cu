// The kernels before and after an experts layer's two GEMMs.
#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "numeric/combine.h"
#include "numeric/routing.h"

namespace sprat::cuda {
namespace {

constexpr int kFewThreads = 256, kManyThreads = 1024, kCombineThreads = 128;
constexpr int kFewTokens = 256;  // Whose sum can all be resident while the GEMM still runs.

struct Cta {
  int index, count, thread, threads;

  SPRAT_DEVICE static void sync() { __syncthreads(); }
  SPRAT_DEVICE static int add(int& counter, int more) { return atomicAdd(&counter, more); }
  SPRAT_DEVICE static void wait() { pdl_wait(); }

  // A lane asks for one sector.
  SPRAT_DEVICE static void prefetch(const uint8_t* row, int64_t bytes, int lane) {
    if (32 * lane < bytes) prefetch_to_l1(row + 32 * lane);
  }
};

__global__ void __launch_bounds__(kManyThreads)
    route_slots(const __grid_constant__ SpratRouteJob job) {
  __shared__ Router router;
  pdl_launch_dependents();
  router.run(job, Cta{int(blockIdx.x), int(gridDim.x), int(threadIdx.x), int(blockDim.x)});
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_rows(const __grid_constant__ SpratCombineJob job, unsigned token_ctas,
                 bool starts_early) {
  const int64_t piece = blockIdx.x % token_ctas * kCombineThreads + threadIdx.x;
  pdl_launch_dependents();
  if (piece >= combined_pieces(job)) return;
  // A GEMM has read the routing, so it is settled. The fence keeps an earlier layer's out of L1.
  if (starts_early)
    __threadfence();
  else
    pdl_wait();
  Combiner(job, blockIdx.x / token_ctas, piece).run([] { pdl_wait(); });
}

}  // namespace

void CommonBackend::route(const SpratRouteJob& job, const SpratContext& context) {
  const int slots = job.slots.tokens * job.slots.top_k;
  const int ctas = ceil_div(slots, ceil_div(slots, partition_of(context).device.multiprocessors));
  const int threads = slots > 2 * ctas ? kManyThreads : kFewThreads;
  Launch{ctas, threads, 0, /*pdl=*/code_architecture(context.device) >= 90}(context.stream,
                                                                            route_slots, job);
}

void CommonBackend::combine(const SpratCombineJob& job, const SpratContext& context) {
  enter_device(context.device);
  const int64_t token_ctas = ceil_div(combined_pieces(job), kCombineThreads);
  Launch{job.slots.tokens * token_ctas, kCombineThreads, 0,
         /*pdl=*/code_architecture(context.device) >= 90}(
      context.stream, combine_rows, job, unsigned(token_ctas), job.slots.tokens <= kFewTokens);
}

}  // namespace sprat::cuda
