# From the project's root: docker build -f deploy/Dockerfile -t hybridrec .
FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
ENV NUMBA_CACHE_DIR=/opt/hybridrec/kernels
RUN python3 -m venv /opt/hybridrec
RUN /opt/hybridrec/bin/pip install --quiet --constraint constraints.txt ".[dask]"
# Kernels are compiled for the builder's CPU. On another CPU type, a worker recompiles them once.
RUN /opt/hybridrec/bin/hybridrec compile

FROM python:3.15-slim
COPY --from=build /opt/hybridrec /opt/hybridrec
RUN chown -R 10001:10001 /opt/hybridrec/kernels
ENV NUMBA_CACHE_DIR=/opt/hybridrec/kernels
ENV PATH=/opt/hybridrec/bin:$PATH
USER 10001:10001
EXPOSE 6066
ENTRYPOINT ["hybridrec"]
CMD ["worker"]
