package main

import (
	"context"
	"time"

	pb "example.com/hailwire/gen/hailwire/v1"
	rpc "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Invoke makes a unary call in envelopes (ENV-2). With NewStream, it lets generated stubs use a link.
func (l *link) Invoke(ctx context.Context, method string, request, response any, _ ...grpc.CallOption) error {
	payload, err := proto.Marshal(request.(proto.Message))
	if err != nil {
		return err
	}
	var timeout time.Duration
	if deadline, ok := ctx.Deadline(); ok {
		timeout = max(time.Until(deadline), time.Millisecond) // 0 would mean none.
	}
	l.callID++
	if err := l.writeFrame(callFrame(l.callID, method, payload, timeout)); err != nil {
		return err
	}
	for {
		data, err := l.readFrame(ctx)
		if err != nil {
			return err
		}
		frame := new(pb.ExchangeResponse)
		if err := proto.Unmarshal(data, frame); err != nil {
			return err
		}
		for _, each := range frame.Envelopes {
			if each.Kind != pb.EnvelopeKind_ENVELOPE_KIND_REPLY || each.CallId != l.callID {
				continue
			}
			if each.Error != nil {
				return errorOf(each.Error)
			}
			return proto.Unmarshal(each.Payload, response.(proto.Message))
		}
	}
}

func (l *link) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, status.Error(codes.Unimplemented, "this example makes only unary calls")
}

func callFrame(id uint64, method string, payload []byte, timeout time.Duration) []byte {
	return encode(&pb.ExchangeRequest{Envelopes: []*pb.Envelope{{
		Kind:      pb.EnvelopeKind_ENVELOPE_KIND_CALL,
		CallId:    id,
		Method:    method,
		Payload:   payload,
		TimeoutMs: uint64(timeout.Milliseconds()),
	}}})
}

func errorOf(failure *pb.Status) error {
	if failure.Code == int32(codes.OK) { // gRPC would make that a nil error.
		return status.Error(codes.Unknown, failure.Message)
	}
	return status.ErrorProto(&rpc.Status{Code: failure.Code, Message: failure.Message, Details: failure.Details})
}
