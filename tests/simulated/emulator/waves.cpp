// Each wave runs as far ahead of the others as barriers allow, so a missing one gives wrong
// answers.
#include "waves.h"

#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "abi/table.h"

namespace emulator {
namespace {

enum class Waiting { kForNothing, kForWave, kForBlock, kFinished };

// swapcontext makes a system call, and this does not.
using Jump = void* [5];
[[gnu::noipa]] void jump_to(Jump to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_fiber(Jump from, Jump to) {
  if (__builtin_setjmp(from) == 0) jump_to(to);
}

struct Block {
  static constexpr int kStackBytes =
      (32 << 10) + 192;  // The stacks' tops avoid each other in cache.
  struct Fiber {
    Jump place;
    Waiting state;
    int wave_syncs;
  };

  const std::function<void()>* kernel;
  int index, thread;
  Jump scheduler;
  Fiber fibers[kThreads];
  std::unique_ptr<char[]> stacks;
};

thread_local Block cta;

void wait(Waiting state) {
  Block::Fiber& fiber = cta.fibers[cta.thread];
  fiber.state = state;
  switch_fiber(fiber.place, cta.scheduler);
}

void fiber_loop() {
  while (true) {
    wait(Waiting::kFinished);
    (*cta.kernel)();
  }
}

[[gnu::noipa]] void start_fiber(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, Block::kStackBytes};
  makecontext(&context, fiber_loop, 0);
  if (__builtin_setjmp(cta.scheduler) == 0) setcontext(&context);
}

// Until all its lanes have finished or are at a barrier. False if they went separate ways.
bool run_wave(int first_thread) {
  Block::Fiber* lanes = cta.fibers + first_thread;
  while (true) {
    int waiting = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      cta.thread = first_thread + lane;
      if (lanes[lane].state != Waiting::kFinished) switch_fiber(cta.scheduler, lanes[lane].place);
      waiting += lanes[lane].state == Waiting::kForWave;
    }
    if (waiting < kLanes) return waiting == 0;
  }
}

bool run_block(const std::function<void()>& kernel, int index) {
  if (!cta.stacks) {
    cta.stacks = std::make_unique_for_overwrite<char[]>(kThreads * Block::kStackBytes);
    for (cta.thread = 0; cta.thread < kThreads; ++cta.thread) {
      start_fiber(&cta.stacks[cta.thread * Block::kStackBytes]);
    }
  }
  cta.kernel = &kernel, cta.index = index;
  for (Block::Fiber& fiber : cta.fibers) fiber.state = Waiting::kForNothing, fiber.wave_syncs = 0;
  const auto finished = [](const Block::Fiber& fiber) { return fiber.state == Waiting::kFinished; };
  while (!std::ranges::all_of(cta.fibers, finished)) {
    for (int first = 0; first < kThreads; first += kLanes) {
      // Odd blocks take their waves in the other order.
      if (run_wave(index % 2 ? kThreads - kLanes - first : first)) continue;
      cta.stacks.reset();
      return false;
    }
  }
  return true;
}

}  // namespace

void run_grid(const std::function<void()>& kernel, int64_t ctas, const SpratContext& context) {
  struct Grid {
    const std::function<void()>& kernel;
    std::atomic<bool> sound = true;
  } grid{kernel};
  const auto run_blocks = [](int64_t begin, int64_t end, void* closure) {
    Grid& grid = *static_cast<Grid*>(closure);
    for (int64_t index = begin; index < end; ++index) {
      if (!run_block(grid.kernel, index)) grid.sound = false;
    }
  };
  sprat::require(ctas > 0, "HIP refuses an empty grid");
  context.parallel_for(ctas, 1, run_blocks, &grid);
  sprat::require(grid.sound, "only some of a wave's lanes reached a matrix instruction");
}

int thread_index() { return cta.thread; }
int cta_index() { return cta.index; }
void sync_cta() { wait(Waiting::kForBlock); }

void sync_wave() {
  ++cta.fibers[cta.thread].wave_syncs;
  wait(Waiting::kForWave);
}

int turn_of_wave() { return cta.fibers[cta.thread].wave_syncs % 2; }

}  // namespace emulator
