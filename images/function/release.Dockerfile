# A release of the SDK, for a caller that does not upload its own.
FROM python:3.11.12-slim-bookworm AS fetched
ARG VERSION
RUN python -m pip install --quiet --root-user-action ignore --no-compile \
      --only-binary :all: --target /all "modal==$VERSION" \
 && mkdir /pkg \
 && mv /all/modal /all/modal_proto /all/modal_version /all/synchronicity /pkg

FROM scratch
COPY --from=fetched /pkg /pkg
