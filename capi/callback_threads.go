package main

// #include "bridge.h"
import "C"

import (
	"sync"
	"time"
)

const (
	// firstCallbackThreads are reserved with the first group.
	firstCallbackThreads = 4
	// maxCallbackThreads is well below the 10,000 threads at which Go ends the process.
	maxCallbackThreads = 4096
	// callbackPatience is how long no callback may return before they get another thread.
	callbackPatience = 10 * time.Millisecond
)

// freeCallbackThreads has a token for each thread that is reserved for callbacks and runs none.
var freeCallbackThreads = func() chan struct{} {
	tokens := make(chan struct{}, maxCallbackThreads)
	for range firstCallbackThreads {
		tokens <- struct{}{}
	}
	return tokens
}()

// callbackQueue is held by the callback that is next to get a thread.
var callbackQueue sync.Mutex

// takeCallbackThread waits until a thread is reserved for one of the program's callbacks, and
// returns the function that gives it back.
//
// A callback holds a thread for as long as it blocks, as on Python's GIL. If a thousand messages
// arrived together, Go would start a thousand threads, and end the process at the first refusal.
// So callbacks take turns. One may be waiting for another, so they get a further thread whenever
// they all seem stuck and the system allows it.
func takeCallbackThread() (giveBack func()) {
	if C.bridge_on_runtime_thread() == 0 {
		return func() {} // The program has called in on this thread, so Go needs no other.
	}
	select {
	case <-freeCallbackThreads:
	default:
		awaitCallbackThread()
	}
	return func() { freeCallbackThreads <- struct{}{} }
}

func awaitCallbackThread() {
	callbackQueue.Lock()
	defer callbackQueue.Unlock()
	for {
		select {
		case <-freeCallbackThreads:
			return
		case <-time.After(callbackPatience):
			if reserveForCallback() {
				return
			}
		}
	}
}
