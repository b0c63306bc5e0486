// plait's own ops. Their tensors have no strides, so "views" here are functions like any other. The comments
// give their arguments, with ! after one that is written to; shapes and dtypes are those of their results.
#pragma once

#include "ir/call.h"

namespace plait::ops {

// (self), (self, dims), (self)
inline constexpr const char* kReshape = "plait::reshape";
inline constexpr const char* kPermute = "plait::permute";
inline constexpr const char* kExpand = "plait::expand";
// (self, steps, start...): one lifted start for each dimension that shrinks.
inline constexpr const char* kSlice = "plait::slice";
// (self!, update, steps, start...): the reverse of a slice.
inline constexpr const char* kUpdateSlice = "plait::update_slice";
// (self, strides, start0) and (self!, update, strides, start0) within each last dimension, for views that overlap.
inline constexpr const char* kStrided = "plait::strided";
inline constexpr const char* kUpdateStrided = "plait::update_strided";
// (self): to another dtype, by value, and by bytes of the last dimension.
inline constexpr const char* kConvert = "plait::convert";
inline constexpr const char* kBitcast = "plait::bitcast";

// (value)
inline constexpr const char* kFull = "plait::full";
// (start, step)
inline constexpr const char* kArange = "plait::arange";
// (distribution, seed, call, a, b, streams): each element depends on its global index alone. In per-device code,
// `streams` may give each device a number, and devices with different numbers draw differently.
inline constexpr const char* kRandom = "plait::random";

// (self, dim, centre): in float64, the sum of the elements, or with a centre of their squared distances from it.
inline constexpr const char* kMoment = "plait::moment";
// (self, dim, best, greatest): the first index at which `self` has `best`, its greatest or least value, or a NaN.
inline constexpr const char* kFirstExtreme = "plait::first_extreme";
// (query, key, value, attn_mask, is_causal, scale, seed, call, dropout, streams): gives the result and each row's
// logsumexp. The mask is added to the scores. Without dropout, the last four are left out. Backward also takes
// grad_out, out and logsumexp, and gives the gradients of the first three.
inline constexpr const char* kAttention = "plait::attention";
inline constexpr const char* kAttentionBackward = "plait::attention_backward";

// (mat1, mat2, bias, dim, unit): a matmul over the whole units of its rows, columns or depth (dim 0, 1 or 2). Then
// (mat1, mat2, bias, dim, unit, out!) adds the few that are left.
inline constexpr const char* kMmBulk = "plait::mm_bulk";
inline constexpr const char* kMmRest = "plait::mm_rest";

// (inputs, bodies): made by the fusion pass.
inline constexpr const char* kFused = "plait::fused";
// (self, least, greatest, ignored, message, is_index_error): see IndexBounds. The step fails if an element is out
// of bounds, and until then the result has it clamped.
inline constexpr const char* kCheck = "plait::check";

// (self): the node's tile in time of a device's shard. Then (tile, out!) writes one back, into a new tensor if
// there is no `out`.
inline constexpr const char* kTakeTile = "plait::take_tile";
inline constexpr const char* kPutTile = "plait::put_tile";
// (self!, mat1, mat2): adds a matmul to a sum, which is float32 for 16-bit matrices.
inline constexpr const char* kAddMatmul = "plait::add_matmul";
// (self, out!) and (self): a shard's copy on the host, for which `out` may offer the memory, and back.
inline constexpr const char* kOffload = "plait::offload";
inline constexpr const char* kReload = "plait::reload";

// (self): the result has a constraint.
inline constexpr const char* kConstrain = "plait::constrain";
// (self, where, exact): what is left of a constraint between partitioning and the placing on stages.
inline constexpr const char* kToStage = "plait::to_stage";
// The collectives, both (self, by), where `by` is a Collective. A reshard keeps the tensor and changes its
// sharding, and the one that ends a reduction may round it to a 16-bit dtype. An exchange works on the devices'
// shards as they are, in per-device code and in rings.
inline constexpr const char* kReshard = "plait::reshard";
inline constexpr const char* kExchange = "plait::exchange";

// (key, value) and (self): a ring's block, and back. Then (query, block, step, dealt, is_causal, scale, ...) for
// each step. See compiler/ops/ring.cpp.
inline constexpr const char* kPackBlock = "plait::pack_block";
inline constexpr const char* kUnpackBlock = "plait::unpack_block";
inline constexpr const char* kRingAttention = "plait::ring_attention";
inline constexpr const char* kRingAttentionBackward = "plait::ring_attention_backward";

// (self, size) and (self): each device's shard as a per-device value, and back. Both keep the buffers as they
// are. The sharding is that of `size`, and the result's constraint.
inline constexpr const char* kToPerDevice = "plait::to_per_device";
inline constexpr const char* kFromPerDevice = "plait::from_per_device";
// Both (self). The first gathers a value from the other processes, and becomes a reshard. The second takes each
// process's own value for its part of a partial sum, whose sharding is the result's constraint.
inline constexpr const char* kToProcess = "plait::to_process";
inline constexpr const char* kSumProcesses = "plait::sum_processes";
// (values): a per-device integer.
inline constexpr const char* kDeviceConstant = "plait::device_constant";

CallPtr fused(FusionBodies bodies);
const FusionBodies& bodies_of(const Call& fused);

Call permute(const Shape& dims);
// An op whose only argument is `self`.
Call unary(const char* op);

}  // namespace plait::ops
