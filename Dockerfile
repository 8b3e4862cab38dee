# The runtime image needs a glibc at least as new as the build image's, libgcc, and CA certificates.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY src src
# `dev` builds faster, for trying out a change to this file.
ARG PROFILE=release
RUN cargo install --locked --path . --profile "$PROFILE" --root /out

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/bin/throughline /usr/local/bin/throughline
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/throughline/
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENV THROUGHLINE_CONFIG=/etc/throughline/throughline.toml
EXPOSE 6380 9380
ENTRYPOINT ["/usr/local/bin/throughline"]
CMD ["serve"]
