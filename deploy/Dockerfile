# From the repository's root: docker build -f deploy/Dockerfile -t hailwire .
FROM python:3.13-slim AS build
WORKDIR /src
COPY README.md constraints.txt pyproject.toml ./
COPY python python
RUN python -m venv /opt/hailwire \
    && /opt/hailwire/bin/pip install --no-cache-dir -c constraints.txt ".[kubernetes,otel,postgres]"

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --home-dir /data --create-home hailwire
COPY --from=build /opt/hailwire /opt/hailwire
ENV PATH=/opt/hailwire/bin:$PATH
ENV PYTHONUNBUFFERED=1
# Below the volume's root, which a platform may own and share with a group.
ENV HAILWIRE_DATA=/data/hailwire
# The server refuses these until it is given TLS or HAILWIRE_ALLOW_PLAINTEXT.
ENV HAILWIRE_GRPC=0.0.0.0:5201
ENV HAILWIRE_HTTP=0.0.0.0:5200
# A number, because Kubernetes cannot tell whether a name is root.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 5200 5201
ENTRYPOINT ["hailwire"]
CMD ["serve"]
