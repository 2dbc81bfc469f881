FROM python:3.11-slim AS build
# Further packages to install, such as your own adapters.
ARG EXTRA_PACKAGES=""
WORKDIR /src
COPY . .
RUN python -m venv /opt/outbox
RUN /opt/outbox/bin/pip install --no-cache-dir . $EXTRA_PACKAGES

FROM python:3.11-slim
COPY --from=build /opt/outbox /opt/outbox
ENV PATH=/opt/outbox/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 9464
ENTRYPOINT ["outbox"]
CMD ["relay"]
