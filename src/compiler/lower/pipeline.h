#pragma once

#include "ir/graph.h"

namespace plait {

// Puts the microbatches of a program with stages into 1F1B order.
//
// They were recorded one after another, each going up the stages and down again, so one stage would work at a time.
// Each visit to a stage gets a slot: twice the microbatch's number, plus the visits that it has made before. With
// three stages, and B for backward:
//
//   stage 0   F0 .  F1 .  F2 B0 F3 B1
//   stage 1   .  F0 .  F1 B0 F2 B1 F3
//   stage 2   .  .  FB0   FB1   FB2
//
// Microbatches and their backward passes are those of the nodes' scopes. Where forward passes follow each other
// with no backward pass, as in an evaluation, each begins where new data meets a weight on the first stage.
//
// A stage then holds the activations of at most as many microbatches as there are stages. No node moves before its
// operands, and all devices keep the one order, so no program can deadlock, whatever its shape.
Graph interleave_microbatches(Graph program);

}  // namespace plait
