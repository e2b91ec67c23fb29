package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	pb "example.com/hailwire/gen/hailwire/v1"
	"github.com/nats-io/nats.go"
	"golang.org/x/crypto/nacl/box"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
)

const segmentBytes, reportBytes = 512 << 10, 1 << 20

// link is a sealed pipe of frames to the server. It carries one call at a time, so it never has
// 8 MiB unread (BUS-7), and it keeps itself alive (BUS-8) only while it waits for an answer.
type link struct {
	conn           *nats.Conn
	inbox          *nats.Subscription
	id             []byte
	subject        string
	shared         *[32]byte
	sent, received uint64 // Packets.
	read, reported uint64 // Bytes of data.
	sendTime       time.Time
	callID         uint64
}

func dial(ctx context.Context, conn *nats.Conn, prefix string, k key) (*link, error) {
	server, err := curvePublic(k.server)
	if err != nil {
		return nil, err
	}
	public, private, err := box.GenerateKey(rand.Reader)
	if err != nil {
		return nil, err
	}
	own := address(k.public, [8]byte(random(8)))
	l := &link{conn: conn, id: random(16), subject: prefix + ".to." + address(k.server, [8]byte{})}
	if l.inbox, err = conn.SubscribeSync(prefix + ".to." + own); err != nil {
		return nil, err
	}
	hello := &pb.Handshake{Link: l.id, EphemeralKey: public[:], Address: own}
	answer, err := l.greet(ctx, hello, k.public, sharedKey(server, curvePrivate(k.seed)))
	if err != nil {
		return nil, fmt.Errorf("no server answers; check the key and the prefix: %w", err)
	}
	l.subject = prefix + ".to." + answer.Address
	l.shared = sharedKey((*[32]byte)(answer.EphemeralKey), private)
	if err := l.send(&pb.Segment{}); err != nil {
		return nil, err
	}
	_, err = l.readFrame(ctx) // The empty frame, or a refusal of the key.
	return l, err
}

// greet repeats the handshake until it is answered (BUS-4).
func (l *link) greet(ctx context.Context, hello *pb.Handshake, public []byte, shared *[32]byte) (*pb.Handshake, error) {
	greeting := encode(sealHandshake(hello, public, [24]byte(random(24)), shared))
	for {
		if time.Since(l.sendTime) >= time.Second {
			if err := l.publish(greeting); err != nil {
				return nil, err
			}
		}
		packet, err := l.nextPacket(ctx)
		if err != nil {
			return nil, err
		}
		if packet == nil || packet.Sequence != 0 {
			continue
		}
		answer, ok := openHandshake(packet, shared)
		if ok && answer.IsAnswer && bytes.Equal(answer.Link, l.id) && len(answer.EphemeralKey) == 32 {
			return answer, nil
		}
	}
}

func (l *link) writeFrame(frame []byte) error {
	for ; len(frame) > segmentBytes; frame = frame[segmentBytes:] {
		if err := l.send(&pb.Segment{Data: frame[:segmentBytes], More: true}); err != nil {
			return err
		}
	}
	return l.send(&pb.Segment{Data: frame})
}

func (l *link) readFrame(ctx context.Context) ([]byte, error) {
	var frame []byte
	for {
		segment, err := l.nextSegment(ctx)
		if err != nil {
			return nil, err
		}
		if segment.Close != nil {
			return nil, errorOf(segment.Close)
		}
		frame = append(frame, segment.Data...)
		l.read += uint64(len(segment.Data))
		if len(segment.Data) > 0 && !segment.More {
			return frame, nil
		}
	}
}

func (l *link) nextSegment(ctx context.Context) (*pb.Segment, error) {
	for {
		if err := l.keepUp(); err != nil {
			return nil, err
		}
		packet, err := l.nextPacket(ctx)
		if err != nil {
			return nil, err
		}
		if packet == nil || packet.Sequence <= l.received {
			continue
		}
		// Only a packet that opens may show a gap, or anyone on the broker could end the link (BUS-6).
		if segment, ok := openSegment(packet, l.shared); ok {
			if l.received++; packet.Sequence != l.received {
				return nil, errors.New("the broker lost a packet; the call may have run")
			}
			return segment, nil
		}
	}
}

// keepUp sends the report of BUS-7 or the sign of life of BUS-8, if one is due.
func (l *link) keepUp() error {
	if l.read-l.reported >= reportBytes {
		l.reported = l.read
		return l.send(&pb.Segment{ReadBytes: l.read})
	}
	if time.Since(l.sendTime) >= time.Second {
		return l.send(&pb.Segment{})
	}
	return nil
}

// nextPacket gives nil for what is not of this link, or once it is time to send again.
func (l *link) nextPacket(ctx context.Context) (*pb.Packet, error) {
	wait, cancel := context.WithDeadline(ctx, l.sendTime.Add(time.Second))
	defer cancel()
	message, err := l.inbox.NextMsgWithContext(wait)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, ctx.Err()
	} else if err != nil {
		return nil, err
	}
	packet := new(pb.Packet)
	if proto.Unmarshal(message.Data, packet) != nil || !bytes.Equal(packet.Link, l.id) {
		return nil, nil
	}
	return packet, nil
}

func (l *link) send(segment *pb.Segment) error {
	l.sent++
	return l.publish(encode(sealSegment(segment, l.id, l.sent, l.shared)))
}

func (l *link) publish(packet []byte) error {
	l.sendTime = time.Now()
	return l.conn.Publish(l.subject, packet)
}

// Close spares the server its wait for a link that has gone silent.
func (l *link) Close() error {
	goodbye := &pb.Status{Code: int32(codes.Unavailable), Message: "the client has finished"}
	return errors.Join(l.send(&pb.Segment{Close: goodbye}), l.conn.Flush())
}

func random(count int) []byte {
	data := make([]byte, count)
	rand.Read(data)
	return data
}
