package store

// The conformance suite skips its tests of Append for a store that lacks it.
var _, _ Appender = (*client)(nil), prefixed{}

// What the conformance tests borrow. They live outside this package, because the suite imports it.
var (
	MustOpen              = mustOpen
	MustOpenFromEnv       = mustOpenFromEnv
	FreeAddress           = freeAddress
	StartRedis            = startRedis
	StartTorchStore       = startTorchStore
	UseTorchStoreToItsEnd = useTorchStoreToItsEnd
	TorchrunEnv           = torchrunEnv
)

func WithPrefix(prefix string, s Store) Store { return prefixed{prefix, s} }
