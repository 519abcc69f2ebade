package cache

import "testing"

// Some processors would otherwise never run takeBlocks, and others never its absence.
func TestCopiesAreExactOnTheOtherMakersProcessors(t *testing.T) {
	if !canStream {
		t.Skip("this processor has no AVX")
	}
	SharingIsDear = !SharingIsDear
	defer func() { SharingIsDear = !SharingIsDear }()
	TestCopiesAreExactAtAnyAlignment(t)
}
