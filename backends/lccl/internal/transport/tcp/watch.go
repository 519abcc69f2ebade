package tcp

import "lccl/backends/lccl/internal/transport/eventfd"

// Watch has event's Wait end for whatever calls of links have found missing since the last Watch, and for nothing else.
func Watch(event *eventfd.Event, links []*Link) {
	event.WatchNone()
	for _, l := range links {
		l.mu.Lock()
		if l.up && l.awaits != 0 { // if the socket is replaced during the wait, the Handler hears of it
			event.Watch(l.socket.fd, l.awaits)
		}
		l.awaits = 0
		l.mu.Unlock()
	}
}
