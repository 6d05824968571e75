// The `sm90a` back end: Hopper alone.
#include <array>
#include <deque>

#include "cuda/common/backend.h"
#include "cuda/common/int4.cuh"
#include "cuda/sm90a/kernel.cuh"
#include "cuda/sm90a/plan.h"

namespace sprat::cuda::sm90a {
namespace {

// The device must be current.
const Machine& machine_facts(int device) {
  static PerDevice<Machine> machines;
  return machines.get(device, [device] {
    // With all the shared memory, one block fills a multiprocessor, whichever kernel it is of.
    constexpr auto kKernel = gemm_kernel<SymmetricInt4Decoder<>, 0, kBlockInputs>;
    allow_shared_bytes<kKernel>(device, kMostSharedBytes);
    Machine machine{device_facts(device), {0, device_facts(device).multiprocessors}};
    for (int size = 2; size <= kMostSplits; ++size) {
      const Launch launch{size, kTiles[0].threads(), kMostSharedBytes, false, size};
      cudaLaunchAttribute attributes[2];
      const cudaLaunchConfig_t config = launch.configure(nullptr, attributes);
      int clusters;
      check(cudaOccupancyMaxActiveClusters(&clusters, kKernel, &config));
      machine.usable_by_cluster_size[size] = clusters * size;
    }
    return machine;
  });
}

// Choosing takes microseconds, and a model asks the same few questions over and over.
Plan plan_for(const Gemm& gemm, int device) {
  using Key = std::array<int, 6>;
  constexpr size_t kRemembered = 16;
  thread_local std::deque<std::pair<Key, Plan>> recent;
  const Key key{device, gemm.m, gemm.n, gemm.k, gemm.group_shift, gemm.zero_point};
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  check(cudaSetDevice(device));
  if (recent.size() == kRemembered) recent.pop_back();
  return recent.emplace_front(key, choose_plan(gemm, machine_facts(device))).second;
}

struct Backend : CommonBackend {
  static std::string probe(int device) {
    const int capability = device_facts(device).capability;
    if (capability != 90) {
      throw std::runtime_error("it is for compute capability 9.0, not " +
                               capability_name(capability));
    }
    return "wgmma and TMA, code for " + capability_name(code_architecture(device)) + "a";
  }

  static void check_support(const SpratWeight& weight, int element, int) {
    CommonBackend::check_support(weight, element);
  }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext& context) {
    const int64_t input_bytes = aligned_input_bytes(problem);
    return input_bytes + handover_bytes(plan_for(Gemm(problem), context.device));
  }

  static void run(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    const Gemm gemm = prepare(problem, workspace, context);
    const Plan plan = plan_for(gemm, context.device);
    void* parcels = static_cast<uint8_t*>(workspace) + aligned_input_bytes(problem);
    with_decoder(gemm, [&]<class Decoder>(std::type_identity<Decoder>) {
      if (gemm.groups_per_block() == 1) {
        launch<Decoder, kBlockInputs>(gemm, plan, parcels, context);
      } else {
        launch<Decoder, kSmallestGroup>(gemm, plan, parcels, context);
      }
    });
  }
};

}  // namespace
}  // namespace sprat::cuda::sm90a

SPRAT_EXPORT_BACKEND(sprat::cuda::sm90a::Backend)
