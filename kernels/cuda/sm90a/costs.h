// The constants of the estimate. tools/planner/fit.py writes this file.
#pragma once

namespace sprat::cuda::sm90a {

struct Costs {
  double small_tile = 0.49;
  double small_input_byte = 0.00147;
  double small_decoding = 0.00328;
  double input_byte = 0.294;
  double decoding = 0.0156;
  double byte_token = 0.00262;
  double half_token = 0.00626;
  double sparse_byte_token = 0.00181;
  double sparse_half_token = 0.00326;
  double promotion = 0.41;
  double promoted_decoding = 0.0154;
  double promoted_large_token = 0.427;
  double promoted_token = 1.66;
  double scaled_promotion = 1.41;
  double shallow_ring = 1.34;
  double store_token = 0.0135;
  double multicast = 11;
  double lone_warpgroup = 0.135;
  double lone_byte_tile = 0.0354;
  double lone_half_tile = 0.072;
  double lone_decoding = 0.000939;
  double memory_bytes = 2.9e+06;
  double l2_bytes = 7.04e+06;
  double reduction_token = 0.036;
  double reduction_cta = 0.35;
  double fixup = 4.55;
  double fixup_token = 0.00925;
};

}  // namespace sprat::cuda::sm90a
