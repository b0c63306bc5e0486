// What `explain`, `trace`, `plait plan` and automatic sharding need of the engine.
#pragma once

#include "compiler/analysis/cost.h"
#include "device/record/dry_run.h"
#include "sharding/mesh.h"

namespace plait {

// Between these, a sync compiles and runs nothing. Ops are put down to the module that was last entered.
void begin_dry_run();
void enter_module(const std::string& name);
std::vector<PlannedProgram> end_dry_run();

// By tensor, the program's input that is its present value. Null if the program does not read that.
std::vector<const Value*> inputs_for(const PlannedProgram& planned, const std::vector<at::Tensor>& tensors);
// On a device: the inputs that are there already.
int64_t resident_bytes(const PlannedProgram& planned);

void begin_trace();
std::shared_ptr<Profile> end_trace();

// From now on, what is not annotated is split over the mesh's axes as would be fastest on the cluster.
void use_automatic_sharding(const Mesh& mesh, const Cluster& cluster);

}  // namespace plait
