package hailwire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "example.com/hailwire/sdks/go/gen/hailwire/v1"
)

// Step runs a function, and records its result or its error. On replay it gives the record.
//
// The input and the result must be JSON values, and the handler always gets the result as read
// back from its JSON. Replay compares the input with the recorded one, but cannot see what a
// closure captures. Step refuses a result type of yours that has an unexported field, unless the
// field is tagged `json:"-"` or the type has its own encoding.
//
// A step is unsafe unless it is [ReadOnly] or [Idempotent]. If an unsafe step is cut off by a
// crash, a panic, a timeout or a lost connection, Step does not return: the handler's deferred
// calls run, and the task waits for a person. See [HandlesUnknownOutcome].
func Step[In, Out any](t *Task, name string, function func(context.Context, In) (Out, error), input In, options ...StepOption) (value Out, err error) {
	isOdd := func(r rune) bool { return !unicode.IsPrint(r) }
	if name == "" || len(name) > 200 || !utf8.ValidString(name) || strings.ContainsFunc(name, isOdd) {
		return value, ErrInvalidArgument.saying("a step's name is 1 to 200 bytes of printable text, not %q", clip(name, 300))
	}
	op := &operation{settings: settingsOf(options)}
	if op.undo != nil && !op.mayHaveEffect() {
		return value, ErrInvalidArgument.saying("step %s is read-only, so it has nothing to undo", name)
	}
	if field := lostField(reflect.TypeFor[Out]()); field != "" {
		return value, ErrInvalidArgument.saying("the result of step %s is stored as JSON, which would lose the unexported field %s; "+
			"export it, or tag it `json:\"-\"` if it may be lost", name, field)
	}
	if op.input, err = encodeJSON(input, "the input of step "+name); err != nil {
		return value, err
	}
	op.likeness = likeness{name, digestOf(op.input)}
	op.resultSchema = func() string { return outputSchemaOf(reflect.TypeFor[Out]()) }
	op.function = func(ctx context.Context) (string, error) {
		result, err := function(ctx, input)
		if err != nil {
			return "", err
		}
		text, err := encodeJSON(result, "its result")
		if err != nil {
			return "", unstorable(name, err)
		}
		return text, nil
	}
	return perform(t, op, resultOf[Out])
}

func unstorable(name string, err error) error {
	return Permanent(fmt.Errorf("step %s ran, but its result cannot be stored: %v", name, err))
}

// A RunningStep is one try of a step. Its methods are safe for concurrent use.
type RunningStep struct {
	x      *execution
	op     *operation
	cancel context.CancelFunc

	// Guarded by x.mu.
	sourceIDs []string
	isStopped bool
}

type stepKey struct{}

// StepOf gives the step for a step's context, or else nil.
func StepOf(ctx context.Context) *RunningStep {
	s, _ := ctx.Value(stepKey{}).(*RunningStep)
	return s
}

// TaskID is the id of the step's task.
func (s *RunningStep) TaskID() string { return s.x.id }

// IdempotencyKey is the same for every try of the step.
func (s *RunningStep) IdempotencyKey() string { return s.x.id + "/" + s.op.step }

// Cite names the memories or turns in the step's result, so that forgetting them erases it.
func (s *RunningStep) Cite(sourceIDs ...string) {
	s.x.mu.Lock()
	defer s.x.mu.Unlock()
	s.sourceIDs = append(s.sourceIDs, sourceIDs...)
}

// Emit is like [Task.Emit]. The output is retracted if the step runs again.
func (s *RunningStep) Emit(content any, options ...EmitOption) error {
	return s.note(outputEntry(content, options))
}

// Progress is like [Task.Progress].
func (s *RunningStep) Progress(note any) error { return s.note(progressEntry(note)) }

// Charge is like [Task.Charge].
func (s *RunningStep) Charge(tokens uint64) error { return s.note(usageEntry(tokens), nil) }

func (s *RunningStep) note(entry *pb.JournalEntry, err error) error {
	if err != nil {
		return err
	}
	x := s.x
	x.writer.makeRoom()
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.steps[s.op.step] != s {
		return ErrFailedPrecondition.saying("this try of step %s has ended", s.op.step)
	}
	if entry.Step = s.op.step; entry.Kind == pb.EntryKind_ENTRY_KIND_OUTPUT {
		x.history.withOutput[entry.Step] = true
	}
	if !x.isLost {
		x.writer.add(entry)
	}
	return nil
}

// stop needs x.mu. Nothing waits for a read-only step to notice.
func (s *RunningStep) stop() {
	s.isStopped = true
	s.cancel()
	if !s.op.mayHaveEffect() {
		delete(s.x.steps, s.op.step)
	}
}

func (x *execution) startStep(op *operation, intent *pb.JournalEntry) {
	if intent != nil && (intent.Effect == pb.Effect_EFFECT_UNSAFE || op.effect == pb.Effect_EFFECT_UNSAFE) {
		x.ready = append(x.ready, op.resultWith(outcomeUnknown(x.id, op.step, "its worker was lost while it ran")))
		return
	}
	// Among branches even a read-only step leaves a trace, or replay could not tell it from its like.
	if op.mayHaveEffect() || intent == nil && len(x.branches) > 1 {
		intent = &pb.JournalEntry{
			Kind: pb.EntryKind_ENTRY_KIND_INTENT, Step: op.step, Digest: []byte(op.digest), Effect: op.effect, HasUndo: op.undo != nil,
		}
		if op.mayHaveEffect() {
			intent.Payload = &pb.Payload{StepArgumentsJson: showArguments(op.input)}
		}
		x.writer.add(intent)
	}
	if x.history.withOutput[op.step] {
		delete(x.history.withOutput, op.step)
		x.writer.add(&pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_RETRACTED, Step: op.step})
	}
	ctx, cancel := context.WithCancel(x.ctx)
	s := &RunningStep{x: x, op: op, cancel: cancel}
	x.steps[op.step] = s
	go s.run(context.WithValue(ctx, stepKey{}, s))
}

func (s *RunningStep) run(ctx context.Context) {
	x, op := s.x, s.op
	if op.mayHaveEffect() {
		isCommitted, mayRun := x.writer.commit(), false
		x.locked(func() {
			if !isCommitted {
				x.lose(false)
			}
			if mayRun = !x.isLost && !s.isStopped; !mayRun {
				delete(x.steps, op.step)
			}
		})
		if !mayRun {
			s.cancel()
			return
		}
	}
	if op.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, op.timeout, errLate)
		defer cancel()
		// A function that ignores its context is left behind.
		context.AfterFunc(ctx, func() {
			if context.Cause(ctx) == errLate {
				s.end("", s.lateFailure())
			}
		})
	}
	var text string
	contain("step "+op.step+" of task "+x.id, func() (err error) {
		text, err = op.function(ctx)
		return err
	}, func(err error) {
		switch {
		case err == nil:
			s.end(text, nil)
		case context.Cause(ctx) == errLate:
			s.end("", s.lateFailure())
		case op.effect == pb.Effect_EFFECT_UNSAFE && (isCutOff(err) || ctx.Err() != nil):
			s.end("", outcomeUnknown(x.id, op.step, publicText(err)))
		default:
			s.end("", failureOf(err, ErrStepFailed))
		}
	})
}

var errLate = errors.New("the step's time has run out")

func (s *RunningStep) lateFailure() *Error {
	cause := fmt.Sprintf("took over %v", s.op.timeout)
	if s.op.effect == pb.Effect_EFFECT_UNSAFE {
		return outcomeUnknown(s.x.id, s.op.step, "it "+cause)
	}
	return ErrDeadlineExceeded.saying("step %s of task %s %s", s.op.step, s.x.id, cause)
}

func (s *RunningStep) end(text string, failure *Error) {
	x, op := s.x, s.op
	defer s.cancel()
	x.locked(func() {
		if x.steps[op.step] != s {
			return
		}
		delete(x.steps, op.step)
		if x.isLost || failure != nil && s.isStopped {
			return // Its intent stands, so a later run knows that it was cut off.
		}
		if failure == nil {
			result := &pb.JournalEntry{
				Kind: pb.EntryKind_ENTRY_KIND_RESULT, Step: op.step, Digest: []byte(op.digest),
				Payload: &pb.Payload{Json: text}, SourceIds: s.sourceIDs,
			}
			err := checkSize(result, "it")
			if err == nil {
				x.ready = append(x.ready, result)
				return
			}
			failure = failureOf(unstorable(op.name, err), ErrStepFailed)
		}
		result := op.resultWith(failure)
		if op.isGivenUp || !mayBeRetried(op, failure) {
			x.ready = append(x.ready, result)
			return
		}
		x.history.failedTries[op.step]++
		x.history.digests[op.step] = op.digest
		delete(x.history.beginnings, op.step)
		result.Kind, result.Effect = pb.EntryKind_ENTRY_KIND_TRY_FAILED, op.effect
		result.TryNumber, result.Retry = x.history.failedTries[op.step], op.retry
		x.leaveToServer(result)
	})
}

// mayBeRetried is false where the server, which decides, is sure to say no.
func mayBeRetried(op *operation, failure *Error) bool {
	var info pb.FailureInfo
	failure.Detail(&info)
	if info.IsPermanent || op.effect == pb.Effect_EFFECT_UNSAFE && (op.retry == nil || failure.Is(ErrOutcomeUnknown)) {
		return false
	}
	switch failure.Code() {
	case codes.Unknown, codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.Internal:
		return true
	}
	_, hasDelay := failure.RetryDelay()
	return hasDelay
}

func outputEntry(content any, options []EmitOption) (*pb.JournalEntry, error) {
	s := settingsOf(options)
	artifact, isWhole := content.(*pb.Artifact)
	if !isWhole {
		parts, err := toParts(content)
		if err != nil {
			return nil, err
		}
		artifact = &pb.Artifact{Parts: parts}
	}
	artifact = proto.CloneOf(artifact) // It is sent later, and its owner may change it.
	artifact.Id, artifact.IsClosed = cmp.Or(artifact.Id, s.artifact, "output"), artifact.IsClosed || s.closes
	entry := &pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_OUTPUT, Replaces: s.replaces, Payload: &pb.Payload{Artifact: artifact}}
	return entry, checkSize(entry, "an output")
}

func progressEntry(note any) (*pb.JournalEntry, error) {
	message, err := toMessage(note, pb.Role_ROLE_AGENT)
	entry := &pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_PROGRESS, Payload: &pb.Payload{Message: proto.CloneOf(message)}}
	return entry, cmp.Or(err, checkSize(entry, "a note"))
}

func usageEntry(tokens uint64) *pb.JournalEntry {
	return &pb.JournalEntry{Kind: pb.EntryKind_ENTRY_KIND_USAGE, TokenCount: tokens}
}
