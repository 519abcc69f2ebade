package cache

import "testing"

// Some processors would otherwise never run takeBlocks, and others never streamPages.
func TestCopiesAreExactOnTheOtherMakersProcessors(t *testing.T) {
	if !canStream {
		t.Skip("this processor has no AVX")
	}
	changeMaker := func() { isAMD, SharingIsDear = !isAMD, !SharingIsDear }
	changeMaker()
	defer changeMaker()
	TestCopiesAreExactAtAnyAlignment(t)
}
