// Package setting reads the LCCL_* variables. One that is empty is unset.
package setting

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"lccl/backends"
)

// Word returns a variable in lower case, without the space around it.
func Word(getenv func(string) string, name string) string {
	return strings.ToLower(strings.TrimSpace(getenv(name)))
}

// Flag returns a variable that is on or off.
func Flag(getenv func(string) string, name string) (bool, error) {
	switch Word(getenv, name) {
	case "", "0", "false", "no", "off":
		return false, nil
	case "1", "true", "yes", "on":
		return true, nil
	}
	return false, backends.Faultf(backends.ErrInvalid, nil, "%s is %q: it must be 0 or 1", name, getenv(name))
}

// Choice returns a variable that is one of choices, of which the first is the default.
func Choice(getenv func(string) string, name string, choices ...string) (string, error) {
	word, last := Word(getenv, name), len(choices)-1
	switch {
	case word == "":
		return choices[0], nil
	case slices.Contains(choices, word):
		return word, nil
	}
	return word, backends.Faultf(backends.ErrInvalid, nil, "%s is %q: it must be %s or %s",
		name, getenv(name), strings.Join(choices[:last], ", "), choices[last])
}

// Number returns a variable that is from least to most. What says what it counts.
func Number(getenv func(string) string, name, what string, usual, least, most int) (int, error) {
	n, err := strconv.Atoi(cmp.Or(Word(getenv, name), strconv.Itoa(usual)))
	if err != nil || n < least || n > most {
		return usual, backends.Faultf(backends.ErrInvalid, nil, "%s is %q: it must be %s, from %d to %d",
			name, getenv(name), what, least, most)
	}
	return n, nil
}

// These name the variables of [GPU.ReserveMiB] and [GPU.Native].
const (
	NVSHMEMReserve = "LCCL_NVSHMEM_RESERVE_MB"
	NVSHMEMNative  = "LCCL_NVSHMEM_NATIVE"
)

// GPU has the variables for GPUs.
type GPU struct {
	Backend                  string
	BlockingWait, CheckFirst bool
	ReserveMiB               int
	// Native asks for NVSHMEM's own collectives.
	Native bool
}

// ReadGPU returns the variables for GPUs.
func ReadGPU(getenv func(string) string) (s GPU, err error) {
	var problems [5]error
	s.Backend, problems[0] = Choice(getenv, "LCCL_CUDA_BACKEND", "auto", "lccl", "nccl", "nvshmem")
	s.BlockingWait, problems[1] = Flag(getenv, "LCCL_BLOCKING_WAIT")
	s.CheckFirst, problems[2] = Flag(getenv, "LCCL_CHECK_FIRST")
	s.ReserveMiB, problems[3] = Number(getenv, NVSHMEMReserve, "a number of MiB", 256, 1, 1<<20)
	s.Native, problems[4] = Flag(getenv, NVSHMEMNative)
	return s, cmp.Or(problems[:]...)
}
