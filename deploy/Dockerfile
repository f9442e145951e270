# The sidecar's image, for amd64 or arm64. From the root of a clone:
#   docker build -f deploy/Dockerfile -t kvxferd:0.1.0 .

FROM debian:12-slim AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
 && python3 -m venv /tools \
 && /tools/bin/pip install build
COPY pyproject.toml README.md CMakeLists.txt /src/
COPY native /src/native
COPY kvxferd /src/kvxferd
RUN /tools/bin/python -m build --outdir /dist /src
# Not in /opt, which a pod may hide behind the volume for queue keys.
RUN python3 -m venv --without-pip /usr/local/lib/kvxferd \
 && /tools/bin/pip --python /usr/local/lib/kvxferd/bin/python install /dist/*.whl

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 7440 --user-group --no-create-home --shell /usr/sbin/nologin kvxferd \
 && install -d -o kvxferd -g kvxferd -m 0750 /run/kvxferd \
 && ln -s /usr/local/lib/kvxferd/bin/kvxferd /usr/local/bin/kvxferd
COPY --from=build /usr/local/lib/kvxferd /usr/local/lib/kvxferd
USER 7440:7440
EXPOSE 7440 9440
ENTRYPOINT ["kvxferd"]
CMD ["serve"]
