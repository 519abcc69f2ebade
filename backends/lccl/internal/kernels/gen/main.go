// Command gen writes the amd64 assembly of package kernels or, with the argument "quantize", of that
// package. It is a module of its own, so that lccl does not depend on avo. Run it with go generate
// in the package's folder.
package main

import (
	"flag"

	asm "github.com/mmcloughlin/avo/build"
)

func main() {
	if flag.Parse(); flag.Arg(0) == "quantize" {
		quantizeKernels()
	} else {
		floatKernels()
		integerKernels()
	}
	asm.Generate()
}
