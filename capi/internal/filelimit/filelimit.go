// Package filelimit puts back the limit on open files, which Go's syscall package raises when it is
// initialised. Children would inherit the raised limit, and programs that call select rely on the
// lower one.
//
// It is a package of its own so that it is initialised within microseconds of syscall: Go takes
// packages in the order of their names, each as soon as its imports are ready.
package filelimit

// #include "filelimit.h"
import "C"

import _ "syscall" // It must be initialised first.

func init() { C.filelimit_restore() }
