package library

// #include <dlfcn.h>
// #include <stdlib.h>
// #include "library.h"
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"lccl/backends"
	"lccl/internal/cuda"
)

// HasTeams reports whether NVSHMEM allows the calls of this file, which otherwise end the process.
func (s Status) HasTeams() bool { return s == Ready || s == SharingByMPS }

// A Call names one of NVSHMEM's collectives. One that only moves data has no DType or Reduce.
type Call struct {
	Kind   backends.Kind
	DType  backends.DType
	Reduce backends.ReduceOp
}

// These are the parts of the reductions' names.
var (
	kindNames = map[backends.Kind]string{backends.AllReduce: "reduce", backends.ReduceScatter: "reducescatter"}
	typeNames = map[backends.DType]string{
		backends.Int8: "int8", backends.Int16: "int16", backends.Int32: "int32", backends.Int64: "int64",
		backends.Uint8: "uint8", backends.Uint16: "uint16", backends.Uint32: "uint32", backends.Uint64: "uint64",
		backends.Float16: "half", backends.BFloat16: "bfloat16", backends.Float32: "float", backends.Float64: "double",
	}
	integerOpNames = map[backends.ReduceOp]string{
		backends.Sum: "sum", backends.Product: "prod", backends.Min: "min", backends.Max: "max",
		backends.BAnd: "and", backends.BOr: "or", backends.BXor: "xor",
	}
	// NVSHMEM's least and greatest of floats may pass over a NaN.
	floatOpNames = map[backends.ReduceOp]string{backends.Sum: "sum", backends.Product: "prod"}
)

func (l *Library) resolveTeams(handle unsafe.Pointer) {
	l.Lacks, l.reductions = C.GoString(C.nvs_resolve_teams(handle)), map[Call]*C.nvs_reduction{}
	for dtype, typeName := range typeNames {
		opNames := floatOpNames
		if dtype.Supports(backends.BXor) {
			opNames = integerOpNames
		}
		for op, opName := range opNames {
			for kind, kindName := range kindNames {
				name := fmt.Sprintf("nvshmemx_%s_%s_%s_on_stream", typeName, opName, kindName)
				symbol := C.CString(name)
				found := C.dlsym(handle, symbol)
				if C.free(unsafe.Pointer(symbol)); found == nil {
					l.Lacks = name
				}
				l.reductions[Call{kind, dtype, op}] = (*C.nvs_reduction)(found)
			}
		}
	}
}

// Has reports whether there is such a collective. The answer is the same in every library that lacks nothing.
func (l *Library) Has(c Call) bool {
	switch c.Kind {
	case backends.Barrier, backends.Broadcast, backends.AllGather, backends.AllToAll:
		return true
	default:
		return l.reductions[c] != nil
	}
}

// A Team is NVSHMEM's handle for some PEs, in an order. It runs one collective at a time.
type Team int32

// NewTeamID is for one of a new team's PEs.
func (l *Library) NewTeamID() (uint64, error) {
	var id C.uint64_t
	err := l.try(func() error { return failed("nvshmemx_team_get_uniqueid", C.nvs_nvshmemx_team_get_uniqueid(&id)) })
	return uint64(id), err
}

// NewTeam is called by the team's PEs alone. It waits for all the work that their devices have.
func (l *Library) NewTeam(ctx context.Context, device *cuda.Device, id uint64, rank, size int) (Team, error) {
	made := make(chan C.nvs_team, 1)
	err := l.together(ctx, device, "make a team", func() error {
		var team C.nvs_team
		config := C.nvs_team_config{version: C.NVS_TEAM_CONFIG_VERSION, num_contexts: C.NVS_TEAM_CONFIG_UNSET, uniqueid: C.uint64_t(id)}
		result := C.nvs_nvshmemx_team_init(&team, &config, C.NVS_TEAM_CONFIG_MASK_UNIQUEID, C.int(size), C.int(rank))
		made <- team
		return failed("nvshmemx_team_init", result)
	})
	if err != nil {
		return 0, err
	}
	return Team(<-made), nil
}

// A Collective is a call with its operands, which are the same on all of a team's PEs.
type Collective struct {
	Call
	Team Team
	Root int
	// To and From are symmetric. Size is that of one rank's part, and is not 0 unless this is a barrier.
	To, From cuda.Pointer
	Size     int
}

// Launch puts c on a stream. It may wait for the other PEs, since NVSHMEM sets some things up at first use.
func (l *Library) Launch(ctx context.Context, device *cuda.Device, s cuda.Stream, c Collective) error {
	team, to, from, size, stream := C.nvs_team(c.Team), C.nvs_pointer(c.To), C.nvs_pointer(c.From), C.size_t(c.Size), C.nvs_stream(s)
	return l.together(ctx, device, "launch a collective", func() error {
		var result C.int
		switch c.Kind {
		case backends.Barrier:
			result = C.nvs_nvshmemx_barrier_on_stream(team, stream)
		case backends.Broadcast:
			result = C.nvs_nvshmemx_broadcastmem_on_stream(team, to, from, size, C.int(c.Root), stream)
		case backends.AllGather:
			result = C.nvs_nvshmemx_fcollectmem_on_stream(team, to, from, size, stream)
		case backends.AllToAll:
			result = C.nvs_nvshmemx_alltoallmem_on_stream(team, to, from, size, stream)
		default:
			result = C.nvs_reduce(l.reductions[c.Call], team, to, from, C.size_t(c.DType.Count(c.Size)), stream)
		}
		return failed("NVSHMEM's "+c.Kind.String(), result)
	})
}
