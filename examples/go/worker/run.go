// One claim of one task: replays its journal, then adds to it. Steps run one at a time.

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	pb "example.com/hailwire/gen/hailwire/v1"
	"google.golang.org/grpc/codes"
)

// errInterrupted unwinds a handler whose claim is over, though its task is not.
var errInterrupted = errors.New("the claim has ended")

type run struct {
	ctx, stepCtx     context.Context
	stopSteps        context.CancelFunc
	worker           pb.WorkerServiceClient
	claimID          string
	claim            *pb.Claim
	intents, results map[string]*pb.JournalEntry
	observed         map[string]bool
	occurrences      map[string]int
	begunCount       uint64
	mustYield        atomic.Bool
	fault            error // Why the journal could not be written.
}

func newRun(ctx context.Context, worker pb.WorkerServiceClient, claimID string, claim *pb.Claim) *run {
	// Only a cancelled task cuts a step short. One that has lost its server is better finished.
	stepCtx, stopSteps := context.WithCancel(context.Background())
	return &run{
		ctx: ctx, stepCtx: stepCtx, stopSteps: stopSteps, worker: worker, claimID: claimID, claim: claim,
		intents: map[string]*pb.JournalEntry{}, results: map[string]*pb.JournalEntry{},
		observed: map[string]bool{}, occurrences: map[string]int{},
	}
}

func (r *run) hear(notice *pb.Notice) {
	if notice.GetPleaseYield() {
		r.mustYield.Store(true)
	} else if codes.Code(notice.GetRevoked().GetCode()) == codes.Canceled {
		r.stopSteps()
	}
}

func (r *run) execute(handler func(*run, string) (string, error)) error {
	defer r.stopSteps()
	created, err := r.readJournal()
	if err != nil {
		return err
	}
	var text strings.Builder
	for _, part := range created.Payload.GetMessage().GetParts() {
		text.WriteString(part.GetText())
	}
	result, err := "", errors.New("the task's message was erased")
	if !created.IsErased {
		result, err = handler(r, text.String())
	}
	if !errors.Is(err, errInterrupted) {
		state := pb.TaskState_TASK_STATE_COMPLETED
		if err != nil {
			state = pb.TaskState_TASK_STATE_FAILED
		}
		r.write(&pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_FINISHED, State: state, Payload: payloadOf(result, err)})
	}
	return r.fault
}

// readJournal notes what earlier runs did, and returns the first entry.
func (r *run) readJournal() (*pb.JournalEntry, error) {
	entries := r.claim.Entries
	for uint64(len(entries)) < r.claim.Task.LastSequence {
		more, err := r.worker.ReadJournal(r.ctx, &pb.ReadJournalRequest{ClaimId: r.claimID, AfterSequence: uint64(len(entries))})
		if err != nil {
			return nil, err
		}
		entries = append(entries, more.Entries...)
	}
	for _, entry := range entries {
		switch entry.Kind {
		case pb.EntryKind_ENTRY_KIND_INTENT:
			r.intents[entry.Step] = entry
		case pb.EntryKind_ENTRY_KIND_RESULT, pb.EntryKind_ENTRY_KIND_OUTCOME:
			r.results[entry.Step] = entry
		case pb.EntryKind_ENTRY_KIND_OBSERVED:
			r.observed[entry.Step] = true
		case pb.EntryKind_ENTRY_KIND_RESOLVED:
			if entry.Resolution == pb.Resolution_RESOLUTION_RETRY {
				delete(r.intents, entry.Step)
			}
		}
	}
	return entries[0], nil
}

// step gives the recorded result if there is one, and otherwise calls do and records what it gives.
func (r *run) step(name string, effect pb.Effect, argument string, do func(context.Context, string) (string, error)) (string, error) {
	r.occurrences[name]++
	r.begunCount++
	step, digest := fmt.Sprintf("%s#%d", name, r.occurrences[name]), sha256.Sum256([]byte(argument))
	intent, result := r.intents[step], r.results[step]
	switch {
	case intent != nil && !intent.IsErased && !bytes.Equal(intent.Digest, digest[:]):
		return "", r.stall(pb.PromptKind_PROMPT_KIND_CHANGED_CODE, name, step, "has other arguments than the journal recorded")
	case result != nil:
		// An OUTCOME is a person's decision, and the journal does not yet say that we were given it.
		if result.Kind == pb.EntryKind_ENTRY_KIND_OUTCOME && !r.observed[step] &&
			!r.write(&pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_OBSERVED, Step: step, BegunCount: r.begunCount}) {
			return "", errInterrupted
		}
		return valueOf(result)
	case intent != nil && intent.Effect == pb.Effect_EFFECT_UNSAFE:
		return "", r.stall(pb.PromptKind_PROMPT_KIND_UNKNOWN_OUTCOME, name, step, "may or may not have had its effect")
	case r.mustYield.Load():
		r.write(&pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_YIELDED})
		return "", errInterrupted
	}
	// The intent is on disk before the effect, so a crash in between leaves a trace.
	if !r.write(&pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_INTENT, Step: step, Digest: digest[:], Effect: effect}) {
		return "", errInterrupted
	}
	result = &pb.JournalEntry{
		Kind: pb.EntryKind_ENTRY_KIND_RESULT, Step: step, Digest: digest[:], BegunCount: r.begunCount,
		Payload: payloadOf(do(r.stepCtx, argument)),
	}
	if !r.write(result) {
		return "", errInterrupted
	}
	return valueOf(result)
}

// stall ends the claim until a person helps.
func (r *run) stall(kind pb.PromptKind, name, step, fault string) error {
	said := &pb.Message{Role: pb.Role_ROLE_AGENT, Parts: []*pb.Part{{Content: &pb.Part_Text{Text: step + " " + fault}}}}
	r.write(&pb.JournalEntry{
		Kind: pb.EntryKind_ENTRY_KIND_STALLED, Step: step, Target: card.Name + "." + name,
		Prompt: &pb.Prompt{Kind: kind}, Payload: &pb.Payload{Message: said},
	})
	return errInterrupted
}

// write reports whether the entry is on disk.
func (r *run) write(entry *pb.JournalEntry) bool {
	_, r.fault = r.worker.AppendJournal(r.ctx, &pb.AppendJournalRequest{ClaimId: r.claimID, Entries: []*pb.JournalEntry{entry}})
	return r.fault == nil
}

func payloadOf(value string, err error) *pb.Payload {
	if err != nil {
		return &pb.Payload{Error: &pb.Status{Code: int32(codes.Unknown), Message: err.Error()}}
	}
	text, _ := json.Marshal(value) // A string always can be.
	return &pb.Payload{Json: string(text)}
}

func valueOf(result *pb.JournalEntry) (value string, err error) {
	if result.IsErased {
		return "", fmt.Errorf("the result of %s was erased", result.Step)
	}
	if failure := result.Payload.GetError(); failure != nil {
		return "", errors.New(failure.Message)
	}
	err = json.Unmarshal([]byte(result.Payload.GetJson()), &value)
	return value, err
}
