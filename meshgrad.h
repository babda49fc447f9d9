// The whole public API. It includes no MPI, CUDA, oneDNN or abseil header.
#pragma once

#include "meshgrad/runtime/comm_stats.h"
#include "meshgrad/runtime/dense_tensor.h"
#include "meshgrad/runtime/error.h"
#include "meshgrad/runtime/memory.h"
#include "meshgrad/runtime/runtime.h"
