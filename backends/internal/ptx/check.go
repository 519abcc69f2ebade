package ptx

import "lccl/internal/cuda"

// A Check is what a [Latch] compares: two words that come from other ranks, and the values that they must have.
type Check struct {
	Label, Sum                 uint64
	ExpectedLabel, ExpectedSum uint64
	// Source is for the host, and is not 0.
	Source uint64
}

// A Stamp writes a [Check] to At. It adds 1 to the uint64 Count, and makes an odd token from the result.
// The check is Weights, with both sums multiplied by that token; but its Sum is 0 if the uint64 Failed is not.
type Stamp struct {
	At, Count, Failed cuda.Pointer
	Weights           Check
}

// Stamp launches stamp.
func (k *Kernels) Stamp(s cuda.Stream, stamp Stamp) error {
	return cuda.Launch(s, k.stamp, 1, 1, &stamp)
}

// A Checksum adds a hash of Size bytes to the uint64 Sum, which is in the device's own memory.
// The hash is the same at any alignment, and on any device.
type Checksum struct {
	Data cuda.Pointer
	Size int
	Sum  cuda.Pointer
}

// Checksum launches c.
func (k *Kernels) Checksum(s cuda.Stream, c Checksum) error {
	// Each thread ends with an atomic add to the one Sum, so it gets more bytes than in a copy.
	const bytesPerThread = 16 * Vector
	if c.Size == 0 {
		return nil
	}
	return cuda.Launch(s, k.checksum, k.blocksFor(c.Size, bytesPerThread), k.threads, &c)
}
