package cache

const canStream = false

// SharingIsDear has not been found to hold here.
const SharingIsDear = false

// Claim does nothing here.
func Claim([]byte) {}

// Fetch does nothing here.
func Fetch([]byte) {}

// Stream is copy. These cores notice a run of stores by themselves.
func Stream(dst, src []byte) { copy(dst, src) }

// Take is copy.
func Take(dst, src []byte, _ bool) { copy(dst, src) }

// Swap copies cell into dst, and then src into cell.
func Swap(dst, cell, src []byte, _ bool) { swapByCopy(dst, cell, src) }

// SwapAndCopy is [Swap], and then copies from into to.
func SwapAndCopy(dst, cell, src, to, from []byte) {
	swapByCopy(dst, cell, src)
	copy(to, from)
}

// Weave copies src into dst, and then calls work on all of a.
func Weave(dst, src, a, _ []byte, _ int, work func(from, to int)) {
	copy(dst, src)
	work(0, len(a))
}
