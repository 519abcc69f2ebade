package backends

// A Holder is an [Execution] that can be kept from writing its output. Its methods
// are called while Advance is not running.
type Holder interface {
	// Hold reports whether the output is still as it was before the operation. If so it stays
	// that way until Release, provided that Advance is not called: a receive matches no message.
	Hold() bool
	// Release follows a Hold that returned true, unless the communicator is aborted instead.
	Release()
}
