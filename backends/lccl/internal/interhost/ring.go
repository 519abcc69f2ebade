package interhost

import "lccl/internal/scratch"

// A ring lends scratch memory, which comes back in the order lent.
type ring struct {
	// limit is the most that it grows to, unless a single loan is larger.
	limit  int
	memory []byte
	// These count the bytes that have been lent and given back, since it was last empty.
	lent, returned int
}

// A loan is some of a ring's memory.
type loan struct {
	memory []byte
	end    int // the ring's count after it
}

// loansPerRing is how many loans of one size a ring grows to hold. A group that does only small operations has small rings.
const loansPerRing = 32

// take returns size bytes, or false if others must first come back.
func (r *ring) take(size int) (l loan, ok bool, err error) {
	if size == 0 {
		return loan{}, true, nil
	}
	if r.lent == r.returned {
		r.lent, r.returned = 0, 0 // the start is the likeliest to be in a cache
		if wanted := max(min(loansPerRing*size, r.limit), size); wanted > len(r.memory) {
			scratch.Release(r.memory)
			if r.memory, err = scratch.Take[byte](wanted); err != nil {
				return loan{}, false, err
			}
		}
	}
	start := r.lent
	if rest := len(r.memory) - start%len(r.memory); rest < size {
		start += rest
	}
	if start+size-r.returned > len(r.memory) {
		return loan{}, false, nil
	}
	r.lent = start + size
	return loan{r.memory[start%len(r.memory):][:size], r.lent}, true, nil
}

func (r *ring) giveBack(l loan) {
	if l.memory != nil {
		r.returned = l.end
	}
}

func (r *ring) release() {
	scratch.Release(r.memory)
	*r = ring{limit: r.limit}
}
