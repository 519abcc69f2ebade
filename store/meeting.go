package store

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"time"
)

// meetingPrefix starts the keys through which ranks meet. A meeting that fails leaves
// some behind, so in a store that outlives its jobs these expire, and no others.
const meetingPrefix = "lccl-meeting/"

// meetingLifetime is how long such a key is kept after its last write.
const meetingLifetime = 7 * 24 * time.Hour

func isMeetingKey(key string) bool { return strings.HasPrefix(key, meetingPrefix) }

// A Meeting is the part of a store in which the ranks of one job find each other.
type Meeting struct {
	prefixed
	advice string // empty if the ranks cannot disagree on their job
}

// ForMeeting returns a view of s, with prefix before every key, for ranks to meet in.
//
// Several jobs may come to one file, port or Redis server at once. If s is such a store,
// or a view of one, the meeting's keys are apart from those of other jobs, and in a
// file or Redis they expire after a week. Any other store is taken to belong to one job.
func ForMeeting(prefix string, s Store) Meeting {
	m := Meeting{prefixed: prefixed{store: s}}
	if own, ok := s.(interface{ meeting() Meeting }); ok {
		m = own.meeting()
	}
	m.prefix += prefix
	return m
}

// Explain adds to timeout, the error of a wait for other ranks, how they may have missed each other.
func (m Meeting) Explain(timeout error) error {
	if m.advice == "" {
		return timeout
	}
	return fmt.Errorf("%w (%s)", timeout, m.advice)
}

func (m Meeting) meeting() Meeting { return m }

func (p prefixed) meeting() Meeting { return ForMeeting(p.prefix, p.store) }

func (c *client) meeting() Meeting { return Meeting{prefixed{c.meetingPrefix, c}, c.meetingAdvice} }

// meetAs keeps the client's meetings apart from those of jobs other than j.
func (c *client) meetAs(j job) {
	// A digest keeps keys short, however long the launcher's names are.
	c.meetingPrefix = fmt.Sprintf("%s%.12x/", meetingPrefix, sha256.Sum256([]byte(j)))
	c.meetingAdvice = j.advice()
}
