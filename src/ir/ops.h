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
// (distribution, seed, call, a, b): each element depends on its global index alone.
inline constexpr const char* kRandom = "plait::random";

// (inputs, formula): made by the fusion pass.
inline constexpr const char* kFused = "plait::fused";

// (self): the result has a constraint.
inline constexpr const char* kConstrain = "plait::constrain";
// (self, kind): made by the partitioner, between the shardings of its operand and its result.
inline constexpr const char* kReshard = "plait::reshard";

// (self, kind, dim): each device takes the shard of the one before it along that dimension, round a ring.
inline constexpr const char* kRotate = "plait::rotate";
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
// (self, kind, members, group_size, split_dim, concat_dim, reduction): see GroupExchange.
inline constexpr const char* kGroupExchange = "plait::group_exchange";
// (self, kind, sources): each device takes the tensor of its source, or zeros for -1.
inline constexpr const char* kSendTo = "plait::send_to";
// (values): a per-device integer.
inline constexpr const char* kDeviceConstant = "plait::device_constant";

// Such an op has a `kind`.
bool is_collective(const Call& call);
// The kind of one that is not counted, since no device needs anything new.
inline constexpr const char* kNoCollective = "none";

Call permute(const Shape& dims);
// An op whose only argument is `self`.
Call unary(const char* op);

}  // namespace plait::ops
