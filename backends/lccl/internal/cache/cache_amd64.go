package cache

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/cpu"
)

const line, block = 64, 128

var (
	canStream = cpu.X86.HasAVX
	isAMD     = vendor() == binary.LittleEndian.Uint32([]byte("Auth"))
)

// SharingIsDear is set on AMD's processors. There, to write a line of which another core has a clean
// copy takes 4 to 10 times as long as to fetch one that the other has changed. See [Take].
var SharingIsDear = canStream && isAMD

// vendor returns the first four letters of the name that CPUID gives.
func vendor() uint32

// Claim starts to fetch b's cache lines for writing, so that a later store need not wait for other cores.
//
//go:noescape
func Claim(b []byte)

// Fetch starts to fetch b's cache lines for reading.
//
//go:noescape
func Fetch(b []byte)

// Stream is copy, between slices of one length that do not overlap, that writes
// past the caches. So it need not fetch dst first, from memory or from another core.
func Stream(dst, src []byte) {
	head, body := blocksOf(dst)
	if body <= 0 || !canStream {
		copy(dst, src)
		return
	}
	copy(dst, src[:head])
	if body >= leastInterleaved && !isAMD {
		pages := (body - block) &^ (interleaved - 1)
		streamPages(&dst[head:][:pages][0], &src[head], pages)
		head, body = head+pages, body-pages
	}
	streamBlocks(&dst[head:][:body][0], &src[head], body)
	copy(dst[head+body:], src[head+body:])
}

// blocksOf returns the bytes of b before its first whole line, and those in whole blocks from there.
func blocksOf(b []byte) (head, body int) {
	head = int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) % line)
	return head, (len(b) - head) &^ (block - 1)
}

// Take is copy, or [Stream], from memory that no other core is using, and that another will write
// next. Where [SharingIsDear] it rewrites a word of each line, with the same value, to make the line its own.
func Take(dst, src []byte, stream bool) {
	switch head, body := blocksOf(dst); {
	case body > 0 && SharingIsDear:
		copy(dst, src[:head])
		takeBlocks(&dst[head:][:body][0], &src[head:][:body][0], body, stream)
		copy(dst[head+body:], src[head+body:])
	case stream:
		Stream(dst, src)
	default:
		copy(dst, src)
	}
}

// Swap copies cell into dst, as [Take] does, and src into cell, in one pass. None of them overlap.
func Swap(dst, cell, src []byte, stream bool) {
	head, body := blocksOf(dst)
	if body <= 0 || !canStream {
		swapByCopy(dst, cell, src)
		return
	}
	swapByCopy(dst[:head], cell[:head], src[:head])
	swapBlocks(&dst[head:][:body][0], &cell[head:][:body][0], &src[head:][:body][0], body, stream)
	swapByCopy(dst[head+body:], cell[head+body:], src[head+body:])
}

// SwapAndCopy is [Swap], and copies from into to, which have the same length, while the cell's lines are on their way
// from the other core. Src may be cell itself, which makes it a [Take]. No others overlap.
func SwapAndCopy(dst, cell, src, to, from []byte) {
	body := 0
	if canStream && len(dst) >= block {
		body = len(dst) &^ (block - 1)
		swapAndCopyBlocks(&dst[0], &cell[:body][0], &src[:body][0], &to[:body][0], &from[:body][0], body)
	}
	swapByCopy(dst[body:], cell[body:], src[body:])
	copy(to[body:], from[body:])
}

//go:noescape
func swapAndCopyBlocks(dst, cell, src, to, from *byte, n int)

// Weave is [Stream], and calls work on successive ranges that cover a and b, which have one length.
// It takes turns at the two, by step bytes, a multiple of 64, and claims a and b ahead of the work.
// So the copy's writes and the work's reads are under way at once. dst overlaps none of the others.
func Weave(dst, src, a, b []byte, step int, work func(from, to int)) {
	head, body := blocksOf(dst)
	at := 0
	for ; canStream && at+step <= min(body, len(a)); at += step {
		weaveLines(&dst[head+at:][:step][0], &src[head+at:][:step][0], &a[at], &b[at], step)
		work(at, at+step)
	}
	fence() // if the goroutine has changed threads, the scheduler's locked instructions have fenced the old one
	head = min(head, len(dst))
	copy(dst, src[:head])
	Stream(dst[head+at:], src[head+at:])
	work(at, len(a))
}

// weaveLines leaves the fence to its caller.
//
//go:noescape
func weaveLines(dst, src, a, b *byte, n int)

func fence()

//go:noescape
func swapBlocks(dst, cell, src *byte, n int, stream bool)

//go:noescape
func takeBlocks(dst, src *byte, n int, stream bool)

// A source that is far from the core is read faster from four pages at once, as each gets a prefetcher.
// On AMD's processors that is slower.
const interleaved, leastInterleaved = 4 << 12, 1 << 20

// streamPages leaves the fence to streamBlocks.
//
//go:noescape
func streamPages(dst, src *byte, n int)

//go:noescape
func streamBlocks(dst, src *byte, n int)
