package cache

const canStream = false

// SharingIsDear has not been found to hold here.
const SharingIsDear = false

// Claim does nothing here.
func Claim([]byte) {}

// Stream is copy. These cores notice a run of stores by themselves.
func Stream(dst, src []byte) { copy(dst, src) }

// Take is copy.
func Take(dst, src []byte, _ bool) { copy(dst, src) }

// Swap copies cell into dst, and then src into cell.
func Swap(dst, cell, src []byte, _ bool) { swapByCopy(dst, cell, src) }
