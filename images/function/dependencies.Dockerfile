# One copy of the SDK's dependencies serves every image, so it is made in none of the user's.
FROM python:3.11.12-slim-bookworm AS fetched
COPY requirements.txt /
# Modules that were compiled for one Python version go. protobuf's works with all, and it falls back
# to plain Python where that cannot be loaded.
RUN python -m pip install --quiet --root-user-action ignore --no-deps --no-compile \
      --only-binary :all: --target /out/__modal/deps --requirement /requirements.txt \
 && find /out -name '*.cpython-*.so' -delete \
 && mkdir /out/pkg \
 && echo 'import sys; sys.path.append("/__modal/deps")' > /out/pkg/sitecustomize.py

FROM scratch
COPY --from=fetched /out /
