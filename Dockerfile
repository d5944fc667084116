# A peer for the CPU. docs/install.md says how to run it.
FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN scripts/build_wheel.sh
# The second link offers only torch, whose +cpu builds pip prefers to those with CUDA.
RUN python -m venv --without-pip /opt/peerd \
    && pip --python /opt/peerd install --no-cache-dir --constraint constraints.txt \
        --find-links dist --find-links https://download.pytorch.org/whl/cpu/torch/ dist/peerd-*.whl \
    && rm -rf /opt/peerd/lib/*/site-packages/torch/include /opt/peerd/lib/*/site-packages/torch/test

FROM python:3.11-slim-bookworm
RUN useradd --uid 1000 --create-home peerd && install -d -o peerd -g peerd -m 700 /state /cache
COPY --from=build /opt/peerd /opt/peerd
# The usual state folder is named after the host, and each new container has another name.
ENV PATH=/opt/peerd/bin:$PATH PEERD_STATE_DIR=/state XDG_CACHE_HOME=/cache
USER 1000:1000
VOLUME /state /cache
EXPOSE 7433
# No shell stands between, so SIGTERM reaches the peer and drains it.
ENTRYPOINT ["peerd"]
