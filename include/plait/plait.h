// SPMD training for libtorch. The names are those of the Python package, which calls these same functions.
//
// A bad argument throws std::invalid_argument. What PyTorch would refuse throws c10::Error, as it does there.
#pragma once

#include "plait/fsdp.h"
#include "plait/loader.h"
#include "plait/mesh.h"
#include "plait/per_device.h"
#include "plait/pictures.h"
#include "plait/runtime.h"
#include "plait/sharding.h"
